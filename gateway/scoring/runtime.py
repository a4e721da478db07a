"""The only module that touches onnxruntime: how a session is set up, and what its failures mean."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime
from numpy.typing import NDArray
from onnxruntime.capi import onnxruntime_pybind11_state as native

from gateway.config.packaged import to_read
from gateway.errors import ConfigError, EventError, ModelHung
from gateway.scoring.onnx_file import MalformedError, has_external_data
from gateway.scoring.watchdog import RUN_SECONDS, watched

MAX_CAUSE_CHARS = 200
_LOG_FATAL_ONLY = 4

# onnxruntime's exceptions share no base class, and its bindings raise built-in ones too.
_FAILURES: tuple[type[Exception], ...] = (
    RuntimeError,
    ValueError,
    *(value for value in vars(native).values() if isinstance(value, type) and issubclass(value, Exception)),
)
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : "
    r"|Load model from .*? failed:"
    r"|Non-zero status code returned while running "
    r"|\. Name:'.*?' Status Message"
    r"|\S+\.(?:cc|cpp|h):\d+ (?:[^()]*?::[^()]*\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with .*?\])? |\w+ )"
)


class Port(NamedTuple):
    """An input or output as the model declares it. None stands for a dimension of any size."""

    name: str
    type: str
    shape: tuple[int | None, ...]


class Session:
    def __init__(self, model: bytes) -> None:
        self._may_loop = b"Loop" in model or b"Scan" in model
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.inter_op.allow_spinning", "0")
        options.add_session_config_entry("session.load_model_format", "ONNX")
        # The arena never returns its largest batch's memory, and a pattern is kept for every batch size.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        # Errors reach us as exceptions, and LightGBM's label, declared as [1], would warn on every batch.
        options.log_severity_level = _LOG_FATAL_ONLY
        try:
            self._session = onnxruntime.InferenceSession(
                model, options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
            # It would hold the whole file, only to load it again for another provider.
            self._session._model_bytes = None
            self.inputs = [_port(declared) for declared in self._session.get_inputs()]
            self.outputs = [_port(declared) for declared in self._session.get_outputs()]
        except _FAILURES as error:
            raise _load_error(error) from error

    def run(self, outputs: list[str], tensors: Mapping[str, NDArray[Any]]) -> list[Any]:
        options = onnxruntime.RunOptions() if self._may_loop else None
        try:
            if options is None:
                results: list[Any] = self._session.run(outputs, tensors)
            else:
                options.log_severity_level = _LOG_FATAL_ONLY
                with watched(options):
                    results = self._session.run(outputs, tensors, options)
        except _FAILURES as error:
            if options and options.terminate:
                raise ModelHung(f"the model ran for more than {RUN_SECONDS:g} s") from None
            raise EventError(f"the model failed: {_cause(error)}") from error
        return results


def read_model(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(
            f"cannot read {path}: {error.strerror}",
            to_read(error, "Check `path`, which is relative to the configuration file, and the file's permissions."),
        ) from error


def check_self_contained(content: bytes) -> None:
    """Loading it must open no other file."""
    try:
        external = has_external_data(content)
    except MalformedError:
        raise _not_onnx() from None
    if external:
        raise ConfigError(
            "the model keeps its weights in another file (external tensor data)",
            "Export it as one file; in PyTorch, pass `external_data=False` to `torch.onnx.export`.",
        )


def _port(declared: Any) -> Port:
    shape = tuple(size if isinstance(size, int) and size > 0 else None for size in declared.shape or ())
    return Port(declared.name, declared.type, shape)


def _cause(error: Exception) -> str:
    """The message without the status codes, source paths and C++ signatures that bury it."""
    cause = " ".join(_NOISE.sub("", str(error)).split()) or type(error).__name__
    return cause if len(cause) <= MAX_CAUSE_CHARS else cause[: MAX_CAUSE_CHARS - 1] + "…"


def _not_onnx() -> ConfigError:
    return ConfigError(
        "the file is not an ONNX model, or is damaged",
        "Copy it again, or convert the model with skl2onnx, onnxmltools or `torch.onnx.export`.",
    )


def _load_error(error: Exception) -> ConfigError:
    message, runtime = str(error), f"onnxruntime {onnxruntime.__version__}"
    damaged = isinstance(error, native.InvalidProtobuf | UnicodeDecodeError)
    if damaged or re.search("No graph was found|not have a graph", message):
        return _not_onnx()
    if found := re.search(r"Opset (\d+) is under development.* domain (\S*) is till opset (\d+)", message):
        used, domain, newest = found.groups()
        return ConfigError(
            f"the model uses opset {used} of {domain or 'ai.onnx'}, which is too new for {runtime}",
            f"Export it for opset {newest} or lower: `target_opset` in skl2onnx and onnxmltools, "
            "`opset_version` in PyTorch.",
        )
    if found := re.search(r"Unsupported model IR version: (\d+), max supported IR version: (\d+)", message):
        used, newest = found.groups()
        return ConfigError(
            f"the model uses IR version {used}, which is too new for {runtime}",
            f"Export it for a lower opset, or set `model.ir_version = {newest}` before saving it.",
        )
    return ConfigError(
        f"{runtime} cannot load the model: {_cause(error)}",
        "Export it again, with standard ONNX operators only.",
    )
