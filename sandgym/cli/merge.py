"""The `sandgym merge` command."""

from pathlib import Path
from typing import Literal

from sandgym.errors import ConfigError


def merge(checkpoint: Path, /, *, out: Path, dtype: Literal["float32", "bfloat16", "float16"] | None = None) -> int:
    """Write a whole model from a LoRA checkpoint that holds only its adapter.

    Parameters
    ----------
    checkpoint
        A checkpoint's folder, such as RUN/checkpoints/step-000010.
    out
        A new folder for the model.
    dtype
        What it is stored in. By default, as its base model is.
    """
    from sandgym.cli.output import staging
    from sandgym.policy import models
    from sandgym.policy.precision import DTYPES
    from sandgym.runs.checkpoints import check_model_weights

    name = str(checkpoint)
    if not models.find_adapter_base(name):
        raise ConfigError(f"{checkpoint} is no checkpoint that holds only an adapter; a whole model needs no merging")
    with staging(out) as staged:
        check_model_weights(name)
        stored_dtype = models.load_hf_config(name).dtype or DTYPES["float32"]
        models.save_copy(name, DTYPES[dtype] if dtype else stored_dtype, staged)
    print(f"Wrote the merged model to {out}")
    return 0
