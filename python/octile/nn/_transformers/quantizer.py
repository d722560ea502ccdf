"""The quantizer through which transformers loads a block-FP8 checkpoint into Octile's layers."""

from collections import defaultdict
from typing import Any

from torch import Tensor
from transformers.core_model_loading import WeightRenaming
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from octile.nn._adopt import formats_of
from octile.nn._transformers import methods, staging
from octile.nn._transformers.checkpoint import CALL, Fp8Parameter, fp8_parameters, read_headers
from octile.nn._transformers.conversions import with_stacked_matrices
from octile.nn._transformers.description import METHOD, Source, asks_for_powers_of_two, fp8_keys

methods.extend()  # here, so that unpickling a model does it too


@register_quantization_config(METHOD)
class OctileConfig(QuantizationConfigMixin):
    """Stands in for a checkpoint's `stated` config while it loads."""

    def __init__(
        self, stated: dict[str, Any] | None = None, trainable: bool = False, **_: object
    ) -> None:
        self.quant_method = METHOD  # type: ignore[assignment]
        self.stated, self.trainable = stated or {}, trainable


class _RenameScales(WeightRenaming):
    """Follows the model's own renamings, and names each weight's scales after the weight."""

    __slots__ = ("names",)

    def __init__(self, conversions: list[Any], found: dict[str, Fp8Parameter]) -> None:
        def renamed(key: str) -> str:
            for each in conversions:
                key = each.rename_source_key(key)[0] if isinstance(each, WeightRenaming) else key
            return key

        super().__init__(staging.STAGED_SCALES, staging.STAGED_SCALES)
        self.names = {
            renamed(scales): renamed(weight) + staging.STAGED_SCALES
            for parameter in found.values()
            for scales, weight in parameter.scales_of.items()
        }

    def rename_source_key(self, source_key: str) -> tuple[str, None]:
        return self.names.get(source_key, source_key), None


@register_quantizer(METHOD)
class OctileQuantizer(HfQuantizer):
    """One stays with each frozen model, which is how Trainer knows to insist on adapters."""

    quantization_config: OctileConfig
    is_trainable = is_compileable = True
    is_qat_trainable = False
    """Whether some layers have master weights, so that Trainer needs no adapters."""

    def __init__(self, quantization_config: OctileConfig, **_: object) -> None:
        # Otherwise some versions do not cast the tensors that they rename to the model's dtype.
        super().__init__(quantization_config, pre_quantized=False)
        self._staged: dict[str, dict[str, staging.Staged]] = defaultdict(dict)

    def is_serializable(self) -> bool:
        return True

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        path, _, name = param_name.rpartition(".")
        staged = self._staged.get(path, {}).get(name)
        if staged is not None and self.quantization_config.trainable:
            return staged.dtype.itemsize
        return param.element_size()

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self._loading = model, read_headers(options["checkpoint_files"])

    def update_weight_conversions(self, conversions: list[Any], *_: object) -> list[Any]:
        """This is the first that a quantizer sees of the checkpoint's names for parameters."""
        if not hasattr(self, "_loading"):  # PEFT asks again, for an adapter's file
            return conversions
        model, headers = vars(self).pop("_loading")
        conversions = with_stacked_matrices(conversions, model)
        found = fp8_parameters(model, headers, conversions)
        stated = self.quantization_config.stated
        if not found and not stated:
            raise ValueError(
                f"{CALL}: {model.name_or_path} has no weights in FP8; "
                "load it with transformers, then call octile.convert"
            )
        for key, parameter in found.items():
            path, _dot, name = key.rpartition(".")
            module = model.get_submodule(path)
            if any(f"{path}.{other}" not in found for other in formats_of(module) or ()):
                raise ValueError(
                    f"{CALL}: the checkpoint has only some of {path}'s projections in FP8; "
                    "store them alike"
                )
            rule = asks_for_powers_of_two(stated)
            self._staged[path][name] = staging.stage(module, name, parameter, rule)
            model.all_tied_weights_keys.pop(key, None)
        return [*conversions, _RenameScales(conversions, found)]

    def postprocess_model(self, model: Any, **options: Any) -> None:
        while self._staged:
            path, staged = self._staged.popitem()
            staging.join(model.get_submodule(path), path, staged)
        joined = fp8_keys(model)
        for target, source in model.all_tied_weights_keys.items():
            if source in joined:
                path, _, name = target.rpartition(".")
                staging.hold(model.get_submodule(path), {name: model.get_parameter(source)})
        model._fp8_source = Source(self.quantization_config.stated, fp8_keys(model))

    def _dequantize(self, model: Any, dtype: Any = None) -> None:
        raise NotImplementedError(
            "dequantize: Octile's layers always multiply in FP8; for plain weights, call "
            "octile.convert(model, trainable=True), and then save_pretrained"
        )
