"""A distillation teacher on real vLLM."""

import pytest
import torch
from helpers import SMOL
from servers import server
from tiny import plain_logprobs

import sandgym
from sandgym.loops.config import load_config
from sandgym.loops.serving.teacher import serve_teacher
from sandgym.policy.models import load_model
from sandgym.records import Row

pytestmark = pytest.mark.vllm
CONTEXT = 512


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    with server(SMOL, tmp_path_factory.mktemp("log") / "log", sync=None, context=CONTEXT + 1) as url:
        teacher = {"model": SMOL, "engine": {"name": "vllm", "urls": url}}
        yield {"algorithm": "distill", "teacher": teacher, "limits.context": CONTEXT}


@pytest.mark.parametrize("temperature", [1.0, 0.8])
async def test_it_scores_tokens_as_the_model_does(settings, tokenizer, temperature):
    ids = tokenizer.encode("To list the files in a folder, run ls. Then remove notes.txt with rm. " * 40)[:CONTEXT]
    rows = [Row(tuple(ids[:length]), (5, 6, *range(length - 8, length)), (), ()) for length in (CONTEXT, 30, CONTEXT)]
    with torch.no_grad():
        expected = plain_logprobs(load_model(SMOL, torch.float32, torch.device("cpu")), ids, temperature)
    async with serve_teacher(load_config("demo", settings | {"sampling.temperature": temperature}), SMOL) as teacher:
        found = torch.tensor(await teacher.score(rows))
    errors = found - expected[[position - 1 for row in rows for position in row.positions]]
    # At another temperature, the normaliser lacks the distribution's tail.
    assert errors.min() > -1e-3 and errors.mean() < (1e-3 if temperature == 1 else 0.15)


def test_a_run_distils_from_it(settings):
    small = {"steps": 1, "groups_per_step": 2, "group_size": 1, "eval.enabled": False, "sampling.temperature": 1}
    line = sandgym.train("demo", **settings, **small).metrics()[1]
    assert line["trained_tokens"] > 0 and abs(line["teacher_kl"]) < 1e-3
