"""What the user and the checkpoint ask of vLLM, where it concerns linear layers and experts."""

from vllm import envs
from vllm.config import get_current_vllm_config_or_none

from octile.integrations._ledger import Ledger

ledger = Ledger("vLLM")


def chosen_by(*variables: str) -> str | None:
    """These are on by default, so a user who sets one has asked for that back end."""
    for name in variables:
        if envs.is_set(name) and getattr(envs, name, False):
            return f"{name} is set"
    return None


def wants_powers_of_two() -> bool:
    """Whether the model was trained with activation scales that are powers of two."""
    quantization = getattr(get_current_vllm_config_or_none(), "quant_config", None)
    return getattr(quantization, "scale_fmt", None) == "ue8m0"


def architectures() -> list[str]:
    model = getattr(get_current_vllm_config_or_none(), "model_config", None)
    return list(model.architectures) if model else []
