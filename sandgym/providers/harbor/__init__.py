"""Any Harbor environment as a provider."""
