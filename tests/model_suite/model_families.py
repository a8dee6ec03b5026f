"""Stand-ins for today's models: the real chat template, a tokenizer of bytes and control tokens, and a tiny model."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from tiny import LINEAR_ATTENTION, SLIDING, tiny_model
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

THINK_TAGS = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
QWEN_TOKENS = "<|im_end|> <|endoftext|> <|im_start|> <|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|>"
GLM_TOKENS = "<|endoftext|> <|user|> <|observation|> [gMASK] <sop> <|system|> <|assistant|>"
GLM_TAGS = f"{THINK_TAGS} <arg_key> </arg_key> <arg_value> </arg_value>"
GEMMA4_TOKENS = (
    "<eos> <turn|> <|tool_response> <bos> <|turn> <|channel> <channel|> <|tool> <tool|> <|tool_call> <tool_call|> "
    '<tool_response|> <|"|> <|think|> <|image> <image|> <|image|>'
)
LLAMA_TOKENS = "<|eot_id|> <|eom_id|> <|end_of_text|> <|begin_of_text|> <|start_header_id|> <|end_header_id|>"
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
# Enough layers that PEFT shortens the adapter's list of targets.
GLM_SHAPE = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "first_k_dense_replace": 1,
    "num_hidden_layers": 4,
}

HERMES_CALL = '<tool_call>\n{"name": "shell", "arguments": {"command": "%s"}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=shell>\n<parameter=command>\n%s\n</parameter>\n</function>\n</tool_call>"
GLM_CALL = "<tool_call>shell\n<arg_key>command</arg_key>\n<arg_value>%s</arg_value>\n</tool_call>"


@dataclass(frozen=True)
class ModelFamily:
    template: str
    architecture: str
    special_tokens: str
    """Those that end a reply come first."""
    tags: str
    call: str
    """A call of the shell tool, as the model writes it."""
    thinking: tuple[str, str] | None = None
    """What a reply has before and after its reasoning."""
    shape: dict = field(default_factory=dict)
    stop_count: int = 1
    before_answer: str = ""
    answer_end: str = "<|im_end|>"
    call_end: str | None = None
    options: dict = field(default_factory=dict)


def qwen(template, architecture, call, thinking, shape):
    return ModelFamily(template, architecture, QWEN_TOKENS, THINK_TAGS, call, thinking, shape, stop_count=2)


def glm(template, call, thinking):
    ends = {"stop_count": 3, "answer_end": "<|user|>", "call_end": "<|observation|>"}
    return ModelFamily(template, "glm4_moe", GLM_TOKENS, GLM_TAGS, call, thinking, GLM_SHAPE, **ends)


def llama(template):
    call = '{"name": "shell", "parameters": {"command": "%s"}}'
    return ModelFamily(template, "llama", LLAMA_TOKENS, "", call, stop_count=3, answer_end="<|eot_id|>")


FAMILIES = {
    "qwen3": qwen("qwen3", "qwen3", HERMES_CALL, ("<think>\n", "\n</think>\n\n"), {}),
    "qwen3-moe": qwen("qwen3_thinking_2507", "qwen3_moe", HERMES_CALL, ("", "\n</think>\n\n"), EXPERTS),
    "qwen3.5": qwen("qwen3_5_think", "qwen3_5_text", XML_CALL, ("", "\n</think>\n\n"), LINEAR_ATTENTION),
    "qwen3.5-moe": qwen(
        "qwen3_5_think",
        "qwen3_5_moe_text",
        XML_CALL,
        ("", "\n</think>\n\n"),
        {**LINEAR_ATTENTION, **EXPERTS, "shared_expert_intermediate_size": 16},
    ),
    "qwen3-coder": qwen("qwen3_coder", "qwen3_moe", XML_CALL, None, EXPERTS),
    "glm-4.5": glm("glm4moe", GLM_CALL, ("\n<think>", "</think>\n")),
    "glm-4.7": glm("glm4_7", GLM_CALL.replace("\n", ""), ("", "</think>")),
    "gpt-oss": ModelFamily(
        "gptoss",
        "gpt_oss",
        "<|return|> <|call|> <|start|> <|end|> <|message|> <|channel|> <|constrain|>",
        "",
        '<|channel|>commentary to=functions.shell <|constrain|>json<|message|>{"command": "%s"}',
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        before_answer="<|channel|>final<|message|>",
        answer_end="<|return|>",
        call_end="<|call|>",
    ),
    "gemma3": ModelFamily(
        "gemma3",
        "gemma3_text",
        "<eos> <end_of_turn> <bos> <start_of_turn>",
        "",
        HERMES_CALL,
        answer_end="<end_of_turn>",
    ),
    "gemma4": ModelFamily(
        "gemma4",
        "gemma4_text",
        GEMMA4_TOKENS,
        "",
        '<|tool_call>call:shell{command:<|"|>%s<|"|>}<tool_call|>',
        ("<|channel>thought\n", "<channel|>"),
        {**SLIDING, "global_head_dim": 16, "vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 8},
        stop_count=3,
        answer_end="<turn|>",
        call_end="<|tool_response>",
        options={"enable_thinking": True},
    ),
    "llama3.1": llama("llama3_1"),
    "llama3.2": llama("llama3_2"),
}


def make_tokenizer(family):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special_tokens = family.special_tokens.split()
    backend.add_special_tokens(special_tokens)
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in family.tags.split()])
    bos_token = next((token for token in special_tokens if token in ("<bos>", "<|begin_of_text|>")), None)
    template = Path(os.environ["SANDGYM_TEMPLATES"], f"{family.template}.jinja").read_text()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=special_tokens[0], bos_token=bos_token, chat_template=template
    )


def save_family(family, folder):
    tokenizer = make_tokenizer(family)
    stop_ids = tokenizer.convert_tokens_to_ids(family.special_tokens.split()[: family.stop_count])
    shape = {"vocab_size": len(tokenizer), "max_position_embeddings": 8192, "initializer_range": 0.1, **family.shape}
    model = tiny_model(family.architecture, eos_token_id=stop_ids, **shape)
    model.generation_config.update(do_sample=True, top_k=20, top_p=0.8, repetition_penalty=1.05)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
