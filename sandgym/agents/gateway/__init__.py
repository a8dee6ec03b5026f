"""An OpenAI-compatible endpoint for one episode, which records what the policy samples for it."""
