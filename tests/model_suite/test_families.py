"""Each family of models, from a folder whose name says nothing."""

import json
from dataclasses import replace

import pytest
import torch
from exact_tokens import assert_exact
from helpers import make_task, play, scripted_policy
from letters import tiny_config
from model_families import FAMILIES, make_tokenizer, save_family
from peft import AutoPeftModelForCausalLM
from tiny import plain_logprobs
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import sandgym
from sandgym.agents.bash import BashAgent
from sandgym.agents.tools import ToolsAgent
from sandgym.envs.clock import Clock
from sandgym.envs.limits import Limits
from sandgym.policy.chat_files import make_template
from sandgym.policy.models import load_hf_config, load_tokenizer
from sandgym.policy.rendering.format_detection import PROBE_TOOL
from sandgym.policy.rendering.template import Template
from sandgym.policy.teacher_forcing import read_replies, render_trajectory
from sandgym.records import Message, Segment, ToolCall, Trajectory

pytestmark = pytest.mark.models


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return FAMILIES[request.param]


@pytest.fixture(scope="module")
def folder(family, tmp_path_factory):
    return str(save_family(family, tmp_path_factory.mktemp("model")))


def make_policy(family, folder, replies):
    tokenizer = load_tokenizer(folder)
    template = make_template(folder, tokenizer, load_hf_config(folder), family.options)
    policy = scripted_policy(tokenizer, [list(template.encode(reply)) for reply in replies])
    return replace(policy, template=template, context=8192)


def think(family, draft):
    return f"{family.thinking[0]}I could try\n{draft}\nbut no.{family.thinking[1]}" if family.thinking else ""


def cut_off(family, draft):
    """A reply that ends in mid-thought."""
    return [f"{family.thinking[0]}I could try\n{draft}\nbut that is risky, so"] if family.thinking else []


async def test_the_bash_agent_runs_no_draft_and_makes_one_row(family, folder):
    draft = "```bash\ntouch drafted\n```"
    answers = [f"{family.before_answer}```bash\n{command}\n```" for command in ("touch done", "ls", "submit")]
    replies = [think(family, draft) + answer + family.answer_end for answer in answers]
    policy = make_policy(family, folder, cut_off(family, draft) + replies)
    episode = await play(make_task(), BashAgent(), policy)
    assert episode.reward == 1 and episode.turns[-2].observation == "done\n"
    assert len(episode.trajectory.rows()) == 1
    assert_exact(policy, episode.trajectory)

    # What follows a reply is what the template itself puts there, less the closing token that the reply has.
    messages = [("user", "a"), ("assistant", "REPLY"), ("user", "done")]
    expected = policy.template.render([sandgym.Message(*message) for message in messages]).partition("REPLY")[2]
    suffix = episode.trajectory.segments[-2].text
    assert expected.removesuffix(suffix) in (family.answer_end, "<|end|>")


async def test_the_tools_agent_reads_the_models_own_calls_and_makes_one_row(family, folder, caplog):
    draft = family.call.rpartition("<|message|>")[2] % "touch drafted"
    end = family.call_end or family.answer_end
    replies = [think(family, draft) + family.call % command + end for command in ("touch done", " ls ", "true")]
    replies = cut_off(family, draft) + replies
    policy = make_policy(family, folder, replies)
    episode = await play(make_task(), ToolsAgent(), policy, turns=len(replies))
    assert episode.reward == 1 and episode.turns[-2].observation == "done\n"
    assert len(episode.trajectory.rows()) == 1
    assert_exact(policy, episode.trajectory)

    assert episode.turns[-2].action == " ls "
    has_own_format = family.template != "gemma3"
    assert ("JSON in <tool_call> tags" in caplog.text) != has_own_format
    if has_own_format:
        [(messages, tools)] = episode.trajectory.conversations()
        first, *_, last_suffix, _ = episode.trajectory.segments
        assert first.text == policy.template.render(messages[:2], tools)
        assert policy.template.render(messages[:-1], tools).endswith(end + last_suffix.text)


def store_endpoint_episode():
    """Two calls and an answer from a reasoning endpoint, as its episode records them."""
    calls = [ToolCall("shell", json.dumps({"command": command}), "c1") for command in ('echo "é"\nls', "true")]
    replies = [Message("assistant", "Looking.", (calls[0],)), Message("assistant", "", (calls[1],))]
    replies.append(Message("assistant", "All done."))
    prompts = [Message("user", "Go."), *[Message("tool", "ok", tool_call_id="c1")] * 2]
    tools = (ToolsAgent()._tools["shell"].spec,)
    segments = []
    for turn, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        segments.append(Segment(2 * turn - 1 if turn else None, (), "", messages=(prompt,), tools=tools))
        segments.append(Segment(2 * turn, (), f"<think>\nPlan {turn}.\n</think>", (), (), (reply,)))
    return Trajectory(tuple(segments)), replies


@pytest.mark.parametrize("with_reasoning", [True, False])
async def test_an_endpoints_replies_are_written_as_the_model_writes_its_own(family, folder, with_reasoning):
    policy = make_policy(family, folder, [])
    stored, replies = store_endpoint_episode()
    trajectory = await render_trajectory(policy, Limits(), stored, 0, with_reasoning=with_reasoning)
    assert len(trajectory.rows()) == 1
    for turn, (written, reply) in enumerate(zip(read_replies(trajectory), replies, strict=True)):
        assert written.reasoning.startswith(f"Plan {turn}.") == with_reasoning and not written.cut
        calls = [[json.loads(call.arguments) for call in message.tool_calls] for message in (written.message, reply)]
        assert calls[0] == calls[1]
        text = policy.template.decode(written.ids)
        assert text.endswith((reply.tool_calls and family.call_end) or family.answer_end)
        if with_reasoning and family.thinking:
            assert text.startswith(f"{family.thinking[0]}Plan {turn}.")
    assert written.message.content == "All done."


async def test_reasoning_is_left_out_for_a_student_that_has_it_turned_off(tmp_path):
    family = replace(FAMILIES["qwen3"], options={"enable_thinking": False})
    policy = make_policy(family, str(save_family(family, tmp_path)), [])
    trajectory = await render_trajectory(policy, Limits(), store_endpoint_episode()[0], 0, with_reasoning=True)
    assert trajectory.segments[-1].text == "All done." and trajectory.segments[1].text.startswith(
        "Looking.\n<tool_call>"
    )


async def test_an_answer_with_no_call_is_kept(family, folder):
    policy = make_policy(family, folder, [f"{think(family, 'x')}{family.before_answer}It is 4.{family.answer_end}"])
    reply = await policy.chat(Limits(), Clock(), seed=0).complete([sandgym.Message("user", "a")], [PROBE_TOOL])
    assert reply.content == "It is 4." and bool(reply.reasoning) == bool(family.thinking)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_lora_step_syncs_saves_and_reloads(family, folder, dtype, caplog):
    config = tiny_config(folder, dtype=dtype, learner={"lr": 0.01, "lora": {}}, max_refills=8, eval={"count": 1})
    run = sandgym.train(config, steps=2, template_options=family.options)
    assert all(line["grad_norm"] > 0 and line["sync_changed_fraction"] > 0 for line in run.metrics()[1:])
    assert "one sequence at a time" not in caplog.text and "marks reasoning" not in caplog.text
    assert ("cannot use tree attention" in caplog.text) == family.architecture.startswith("qwen3_5")

    [row] = list(run.episodes())[-1].trajectory.rows()  # sampled by the last version
    base = AutoModelForCausalLM.from_pretrained(folder)
    merged = AutoModelForCausalLM.from_pretrained(run.checkpoint())
    adapted = AutoPeftModelForCausalLM.from_pretrained(run.checkpoint() / "adapter")
    assert merged.dtype == getattr(torch, dtype)
    with torch.no_grad():
        before, after, after_adapter = (plain_logprobs(model, row.ids) for model in (base, merged, adapted))
    tolerance = 1e-4 if dtype == "float32" else 0.1
    assert after[-1].item() == pytest.approx(row.logprobs[-1], abs=tolerance)
    assert (after - after_adapter).abs().mean() < min(tolerance, (after - before).abs().mean() / 5)


def test_sft_on_solutions_closes_the_reasoning_that_a_prompt_opens(family, folder):
    run = sandgym.train(
        {"model": folder, "tasks": "hello", "algorithm": "sft", "sft_batch": 1, "steps": 1, "eval": {"count": 1}},
        limits={"turns": 2, "tokens_per_turn": 100},
    )
    assert run.metrics()[1]["success"] == 1
    first_reply = next(episode for episode in run.episodes() if episode.split == "train").trajectory.segments[1]
    assert first_reply.text.startswith(family.before_answer)


def test_a_checkpoint_is_prompted_and_sampled_elsewhere_as_it_was_in_training(tmp_path):
    folder = save_family(FAMILIES["qwen3-coder"], tmp_path / "base")
    make_tokenizer(FAMILIES["qwen3.5"]).save_pretrained(folder)
    config = tiny_config(
        "base", tasks="hello", agent="tools", template_options={"enable_thinking": False}, eval={"count": 1}
    )
    run = sandgym.train(
        config, steps=1, group_size=2, learner={"lora": {}}, limits={"turns": 1}, sampling={"temperature": 0.7}
    )
    first = next(run.episodes()).trajectory.segments[0]
    messages = [{"role": message.role, "content": message.content} for message in first.messages]

    for saved in (run.checkpoint(), run.checkpoint() / "adapter"):
        tokenizer = AutoTokenizer.from_pretrained(saved)
        ask = {"tools": list(first.tools), "add_generation_prompt": True, "tokenize": False}
        assert tokenizer.apply_chat_template(messages, **ask) == first.text
        assert tokenizer.apply_chat_template(messages, enable_thinking=True, **ask).endswith("<think>\n")
        assert Template(tokenizer, {}).tool_format.parser.name == tokenizer.init_kwargs["sandgym"]["tool_format"]
    adapter_config = json.loads((run.checkpoint() / "adapter/adapter_config.json").read_text())
    assert adapter_config["base_model_name_or_path"] == str(folder)

    model = AutoModelForCausalLM.from_pretrained(run.checkpoint())
    ids = torch.tensor([first.ids[-20:]])
    generated = model.generate(ids, max_new_tokens=1, output_scores=True, return_dict_in_generate=True)
    torch.testing.assert_close(generated.scores[0], model(ids).logits[:, -1] / 0.7)


def test_a_renderer_that_disagrees_with_the_template_is_reported(caplog):
    Template(make_tokenizer(FAMILIES["qwen3"]), {}, renderer="qwen3")
    assert not caplog.text
    Template(make_tokenizer(FAMILIES["qwen3-moe"]), {}, renderer="qwen3")
    assert "where the model's chat template has '<think>" in caplog.text


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5"])
def test_a_model_that_is_published_with_a_vision_tower_trains_its_text_half(name, tmp_path):
    family = FAMILIES[name]
    text_config = AutoConfig.from_pretrained(save_family(family, tmp_path / "base"))
    vision_config = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision_config |= {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
    kind = family.architecture.removesuffix("_text")
    config = AutoConfig.for_model(kind, text_config=text_config.to_dict(), vision_config=vision_config)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "base")

    config = tiny_config("base", learner={"lr": 0.01, "lora": {}}, max_refills=8, eval={"count": 1})
    run = sandgym.train(config, steps=2)
    [row] = list(run.episodes())[-1].trajectory.rows()
    adapter = run.checkpoint() / "adapter"
    assert "vis" not in (adapter / "adapter_config.json").read_text().partition("target_modules")[2].partition("]")[0]
    for model in (
        AutoModelForCausalLM.from_pretrained(run.checkpoint()),
        AutoPeftModelForCausalLM.from_pretrained(adapter),
    ):
        assert plain_logprobs(model, row.ids)[-1].item() == pytest.approx(row.logprobs[-1], abs=1e-4)


def test_reasoning_that_is_marked_in_an_unknown_way_is_reported(tmp_path, caplog):
    folder = str(save_family(FAMILIES["qwen3"], tmp_path))
    tokenizer = load_tokenizer(folder)
    tokenizer.chat_template = tokenizer.chat_template.replace("think>", "ponder>")
    make_template(folder, tokenizer, load_hf_config(folder), {})
    assert "marks reasoning in a way" in caplog.text
