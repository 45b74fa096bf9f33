"""The model that the benchmarks of loading once use."""

from importlib import import_module
from typing import Any

CAST = "float32"  # its file has bfloat16, which most processors are slow at


def fetch(scale: float) -> str:
    """Gives its name. A small run takes a small model."""
    is_small = scale < 1
    name = "distilbert/distilgpt2" if is_small else "HuggingFaceTB/SmolLM2-135M-Instruct"
    import_module("huggingface_hub").hf_hub_download(name, "model.safetensors")
    return name


def load_model(name: str, dtype: str) -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def load_both(name: str, dtype: str) -> tuple[Any, Any]:
    import transformers

    return load_model(name, dtype), transformers.AutoTokenizer.from_pretrained(name)


def read(model: Any) -> int:
    """Reads every weight, with nothing left behind, and gives their size."""
    for weight in model.parameters():
        weight.detach().max()
    return sum(weight.nbytes for weight in model.parameters())


def warm_up(name: str) -> None:
    """Loads the libraries' code, so that neither its time nor its memory is counted."""
    transformers = import_module("transformers")
    import_module("torch").set_num_threads(1)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    import_module("transformers.models.auto.tokenization_auto")
    read(load_model(name, "auto"))
