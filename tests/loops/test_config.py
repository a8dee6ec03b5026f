import pytest

from sandgym import ConfigError
from sandgym.loops.config import load_config
from sandgym.loops.config_files import PRESETS
from sandgym.loops.rollout.pool import RolloutPool
from sandgym.utils.settings import parse_overrides


def demo(*overrides):
    return load_config("demo", parse_overrides(overrides))


@pytest.mark.parametrize("preset", sorted(PRESETS.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_preset_loads_and_survives_being_written_out(preset):
    config = load_config(preset.stem, {})
    assert RolloutPool(config).agents and load_config(config.model_dump(mode="json"), {}) == config


def test_overrides_reach_nested_keys_and_leave_their_siblings():
    config = demo("learner.lr=1e-5", "tasks=[a, b]", "agent.system=Hi", "provider.name=local")
    assert (config.learner.lr, config.model_dump()["tasks"], config.agent.system) == (1e-5, ("a", "b"), "Hi")
    assert demo("restore=a", "restore.parts=policy").restore.path == "a"
    assert config.agent.examples == demo().agent.examples


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stesp=3", "stesp: unknown key; did you mean 'steps'"),
        ("learner.rl=3", "learner.rl: unknown key"),
        ("agent.sytsem=a", "agent.sytsem: unknown key"),
        ("provider={name: local, image: a}", "provider.*image"),
        ("steps=many", "steps: .*'many'"),
        ("steps=true", "steps"),
        ("steps.a=1", "steps"),
        ("learner.lr=.nan", "learner.lr"),
        ("sampling.top_p=0.9", "sampling.top_p: only 1"),
        ("group_size=1", "group_size"),
        ("ppo.lam=0.9", "ppo: algorithm=grpo has no use"),
        ("demonstrations=policy", "algorithm=sft"),
        ("rho.low=0.1", "correction=mask"),
        ("engine=sglang", "engine: none is named 'sglang'"),
        ("engine.urls=a", "engine.urls: unknown key"),
        ("engine={name: vllm, urls: 'localhost:1'}", "engine.urls.0: expected an address"),
        ("engine={name: vllm, urls: 'http://a', gpus: 1}", "gpus is for servers that sandgym starts"),
        ("engine={name: vllm, gpus: [1, 2, 3], tensor_parallel: 2}", "gpus must list 2"),
        ("engine={name: vllm, sync: lora}", "needs learner.lora"),
        ("engine=openai", "engine.url: required"),
        ("restore={path: a, parts: [polcy]}", "restore.parts"),
        ("agent=nobody", "agent: none is named 'nobody'; choose from bash"),
        ("agent=no.such:thing", "cannot load 'no.such:thing'"),
        ("steps", "key=value"),
        ("tasks=[a", "tasks"),
    ],
)
def test_a_bad_setting_is_refused_by_name(override, message):
    with pytest.raises(ConfigError, match=message):
        RolloutPool(demo(override))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "c.yaml").write_bytes("tasks: tâches\r\nlearner:\r\n  lr: 1e-5".encode(encoding))
    config = load_config("c.yaml", {})
    assert (config.tasks[0].path, config.learner.lr) == ("tâches", 1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- a", "key: value"),
        ("a: 1\n\tb: 2", "line 2"),
        ("steps: 1\nsteps: 2", "set twice"),
        ("", "tasks"),
        ("a: &a [*a]", "aliases"),
        ("a: " + "[" * 99 + "]" * 99, "nested more than 32"),
        pytest.param("a: " + "[" * 9999, "nested more than 32", id="unclosed"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30)), "aliases"),
    ],
)
def test_bad_yaml_names_the_file(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(ConfigError, match=f"c.yaml: .*{message}"):
        load_config("c.yaml", {})


def test_a_section_keeps_its_other_keys_unless_its_name_changes():
    config = load_config("demo", {"limits": {"turns": 1}, "agent": "bash"})
    assert (config.limits.turns, config.limits.tokens_per_turn, config.agent) == (1, 28, demo().agent)
    assert load_config("demo", {"agent": "oracle"}).agent.model_extra == {}


def test_a_config_extends_a_preset_or_a_file_beside_it(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/base.yaml").write_text("extends: demo\nlimits: {turns: 1}")
    (tmp_path / "in/c.yaml").write_text("extends: base.yaml\nsteps: 3")
    config = load_config("in/c.yaml", {})
    assert (config.steps, config.limits.turns, config.limits.tokens_per_turn) == (3, 1, 28)
    (tmp_path / "in/base.yaml").write_text("extends: c.yaml")
    with pytest.raises(ConfigError, match="leads back"):
        load_config("in/c.yaml", {})
