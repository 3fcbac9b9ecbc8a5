"""Hook the libraries as a script imports them: record its batches, and let it update and save nothing."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from .recorder import Recorder
from .settings import trainer_on_stack

STARTED = "started"  # a folder with a file for each process in which this runs


def start(site: str, folder: str, batches: int, parent: int) -> None:
    """`site` holds the sitecustomize module that calls this, in place of the environment's own."""

    def sign_in() -> None:
        if Path(folder).exists():
            Path(folder, STARTED, str(os.getpid())).touch()

    sign_in()
    os.register_at_fork(after_in_child=sign_in)
    recorder = Recorder(Path(folder), batches, parent)
    atexit.register(recorder.at_exit)
    sys.meta_path.insert(0, _AfterImport(_Patches(recorder).by_module))
    own = PathFinder.find_spec("sitecustomize", [each for each in sys.path if each != site])
    if own and own.loader:
        own.loader.exec_module(module_from_spec(own))


class _AfterImport:
    def __init__(self, patches: Mapping[str, Callable[[Any], None]]) -> None:
        self._patches = patches

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._patches:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        if (spec := next(filter(None, others), None)) is not None and spec.loader is not None:
            run = spec.loader.exec_module

            def run_and_patch(module: ModuleType) -> None:
                run(module)
                self._patches[name](module)

            spec.loader.exec_module = run_and_patch  # type: ignore[method-assign]
        return spec


class _Patches:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.by_module: dict[str, Callable[[Any], None]] = {
            "torch": self._torch,
            "safetensors.torch": lambda module: self._guard(module, "save_file", "save_model"),
            "accelerate.accelerator": lambda module: self._guard(module.Accelerator, "save_state", "save_model"),
            "torch.distributed.checkpoint": lambda module: self._guard(module, "save", "async_save"),
            "transformers.modeling_utils": lambda module: self._transformers_model(module.PreTrainedModel),
            "transformers.generation.utils": lambda module: self._generate(module.GenerationMixin),
            "peft.peft_model": lambda module: self._model(module.PeftModel),
            "transformers.trainer": self._trainer,
        }

    def _torch(self, torch: Any) -> None:
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        register_optimizer_step_pre_hook(lambda optimizer, *_: self._recorder.before_update(optimizer))
        save = torch.save

        @wraps(save)
        def save_unless_weights(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
            """A script may cache its data with this, and libraries send objects with it through memory."""
            if _holds_weights(obj) and (isinstance(f, (str, os.PathLike)) or hasattr(f, "name")):
                self._instead_of_saving()
            else:
                save(obj, f, *args, **kwargs)

        torch.save = save_unless_weights

    def _model(self, kind: Any) -> None:
        def call(model: Any, *args: Any, **kwargs: Any) -> Any:
            inherited: Any = super(kind, model)
            return self._recorder.call(model, lambda: inherited.__call__(*args, **kwargs), args, kwargs)

        kind.__call__ = call
        self._guard(kind, "save_pretrained", "push_to_hub")

    def _transformers_model(self, kind: Any) -> None:
        """Each class's `forward` is hooked too, as its first model is made, since some scripts call it by name."""
        self._model(kind)
        init = kind.__init__

        @wraps(init)
        def hook_and_init(model: Any, *args: Any, **kwargs: Any) -> None:
            self._forward(type(model))
            init(model, *args, **kwargs)

        kind.__init__ = hook_and_init

    def _forward(self, kind: Any) -> None:
        if hasattr(forward := kind.forward, "is_recorded"):
            return

        @wraps(forward)
        def call(model: Any, *args: Any, **kwargs: Any) -> Any:
            return self._recorder.call(model, lambda: forward(model, *args, **kwargs), args, kwargs)

        call.is_recorded = True  # type: ignore[attr-defined]
        kind.forward = call

    def _generate(self, kind: Any) -> None:
        generate = kind.generate

        @wraps(generate)
        def generate_and_note(*args: Any, **kwargs: Any) -> Any:
            self._recorder.samples.add(output := generate(*args, **kwargs))
            return output

        kind.generate = generate_and_note

    def _trainer(self, module: Any) -> None:
        kind, train = module.Trainer, module.Trainer.train

        @wraps(train)
        def train_and_stop(*args: Any, **kwargs: Any) -> Any:
            result = train(*args, **kwargs)
            return self._recorder.stop() if self._recorder.has_started else result

        kind.train = train_and_stop
        kind._maybe_log_save_evaluate = kind.init_hf_repo = lambda *_, **__: None
        module.get_reporting_integration_callbacks = lambda *_: []
        self._guard(kind, "save_model", "push_to_hub")

    def _guard(self, holder: Any, *names: str) -> None:
        for name in names:
            if hasattr(holder, name):
                setattr(holder, name, wraps(getattr(holder, name))(lambda *_, **__: self._instead_of_saving()))

    def _instead_of_saving(self) -> None:
        """What follows a loop's save may take it for granted, and delete older checkpoints or upload this one."""
        if self._recorder.has_started and not trainer_on_stack():
            self._recorder.stop()
        print("padwise: this is a dry run, so the weights were not saved.", file=sys.stderr)


def _holds_weights(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(str(key).endswith(("weight", "param_groups")) or _holds_weights(each) for key, each in value.items())
    return isinstance(value, (sys.modules["torch"].nn.Module, sys.modules["torch"].nn.Parameter))
