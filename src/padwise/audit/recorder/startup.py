"""Hook the libraries as a script imports them: record its batches, skip its updates, and end it after its training.

Files and connections are guarded by the sandbox, and not by any hook here. The hooks on trackers and the hub only let
a script go on where its library would wait for a real answer. The hook on `generate`'s settings uses a private method.
"""

from __future__ import annotations

import atexit
import os
import socket
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial, wraps
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ...injection import AfterImport
from .callers import is_script_calling
from .connections import Connections
from .notes import STARTED, note_held_back
from .recorder import Recorder
from .samples import sample_of_completion
from .source_hooks import SourceHooks

if TYPE_CHECKING:
    from .watcher import Watcher

Patch = Callable[[Any], None]

# The audit events of starting a program, and which of their arguments is the command.
_STARTS_A_PROGRAM = {"subprocess.Popen": 1, "os.system": 0, "os.exec": 1, "os.posix_spawn": 1}


def start(folder: str, batches: int, rows: int, allowed_hosts: Collection[str]) -> None:
    def sign_in() -> None:
        Path(folder, STARTED, str(os.getpid())).touch()

    recorder, connections = Recorder(Path(folder), batches, rows), Connections(Path(folder), allowed_hosts)
    hooks = _Hooks(Path(folder), recorder, connections)
    atexit.register(recorder.at_exit)
    connections.inspect(socket.socket, "send", "sendall", "sendto", "sendmsg", "sendfile")
    sys.addaudithook(hooks.on_event)
    patches = [hooks.by_module, SourceHooks(recorder).by_module]
    AfterImport({name for each in patches for name in each}, partial(_patch, patches, recorder))
    sign_in()
    os.register_at_fork(after_in_child=sign_in)


def _patch(patches: Sequence[Mapping[str, Patch]], recorder: Recorder, name: str, module: ModuleType) -> None:
    try:
        for patch in (each[name] for each in patches if name in each):
            patch(module)
    except AttributeError as error:
        library = name.partition(".")[0]
        recorder.stop(
            f"padwise stopped it as it imported {library}, since it cannot guard this version ({error}). Upgrade "
            f"padwise, or use another version of {library}"
        )


class _Hooks:
    def __init__(self, folder: Path, recorder: Recorder, connections: Connections) -> None:
        self._folder, self._recorder, self._connections = folder, recorder, connections
        self.by_module: dict[str, Patch] = {
            "ssl": self._ssl,
            "inspect": _find_modules_by_name,
            "torch": lambda module: self._modules(module.nn.Module),
            "torch.optim.optimizer": lambda module: self._optimizer(module.Optimizer),
            "transformers.modeling_utils": lambda module: self._transformers_model(module.PreTrainedModel),
            "transformers.generation.utils": lambda module: self._generate(module.GenerationMixin),
            "padwise.runtime.generation.request": lambda module: self._completion(module.Completion),
            "transformers.trainer": self._trainer,
            "accelerate.accelerator": lambda module: self._trackers(module, "filter_trackers"),
            "huggingface_hub.hf_api": self._hub,
            "transformers.utils.hub": lambda module: self._skip(module.PushToHubMixin, "push_to_hub"),
            "datasets.arrow_dataset": lambda module: self._skip(module.Dataset, "push_to_hub"),
            "datasets.dataset_dict": lambda module: self._skip(module.DatasetDict, "push_to_hub"),
        }

    @cached_property
    def _watcher(self) -> Watcher:
        from .watcher import Watcher

        return Watcher(self._recorder)

    def on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Mark new sockets. End the run if the script starts a program after an update, which may be its next step."""
        if event == "socket.connect":
            self._connections.mark(arguments[0])
        elif event in _STARTS_A_PROGRAM and self._recorder.has_updated and is_script_calling():
            command = arguments[_STARTS_A_PROGRAM[event]]
            words = [command] if isinstance(command, (str, bytes)) else command
            note_held_back(self._folder, "running", " ".join(map(os.fsdecode, words)))
            self._recorder.stop()

    def _ssl(self, ssl: Any) -> None:
        self._connections.inspect(ssl.SSLSocket, "send", "write")
        self._connections.inspect(ssl.SSLObject, "write")

    def _optimizer(self, kind: Any) -> None:
        """Skip each optimizer's `step`. torch passes it through `profile_hook_step` when a class is first used."""

        def in_place_of(step: Callable[..., Any]) -> Callable[..., Any]:
            self._recorder.has_optimizer = True

            @wraps(step)
            def skip_step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
                closure = next((each for each in (*args, kwargs.get("closure")) if callable(each)), None)
                with sys.modules["torch"].enable_grad():  # Lightning runs its forward and backward pass in here
                    loss = closure() if closure else None
                note_held_back(self._folder, "updating", f"the weights, by {type(optimizer).__name__}")
                self._recorder.instead_of_update(optimizer)
                return loss

            return skip_step

        _replace(kind, "profile_hook_step", staticmethod(in_place_of))

    def _modules(self, kind: Any) -> None:
        call = kind.__call__

        @wraps(call)
        def watch(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._watcher.call(module, partial(call, module), args, kwargs)

        kind.__call__ = watch

    def _transformers_model(self, kind: Any) -> None:
        """Hook each class's `forward` as its first model is made, since some scripts call that by name."""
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
        def watch(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._watcher.call(model, partial(forward, model), args, kwargs)

        watch.is_recorded = True  # type: ignore[attr-defined]
        kind.forward = watch

    def _generate(self, kind: Any) -> None:
        generate, get_criteria = kind.generate, kind._get_stopping_criteria

        @wraps(generate)
        def watch(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._watcher.generate(model, partial(generate, model), args, kwargs)

        @wraps(get_criteria)
        def note_settings(model: Any, generation_config: Any, stopping_criteria: Any, *args: Any, **kwargs: Any) -> Any:
            self._watcher.on_generation_config(model, generation_config, stopping_criteria)
            return get_criteria(model, generation_config, stopping_criteria, *args, **kwargs)

        kind.generate, kind._get_stopping_criteria = watch, note_settings

    def _completion(self, kind: Any) -> None:
        """Note each sample of `padwise.Generator`, as its completion is made."""
        init = kind.__init__

        @wraps(init)
        def init_and_note(completion: Any, *args: Any, **kwargs: Any) -> None:
            init(completion, *args, **kwargs)
            with self._recorder.reporting_failure():
                self._recorder.note_samples([sample_of_completion(completion)])

        kind.__init__ = init_and_note

    def _trainer(self, module: Any) -> None:
        kind, train = module.Trainer, module.Trainer.train

        @wraps(train)
        def train_and_stop(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            if trainer.args.eval_on_start:
                note_held_back(self._folder, "calling", "Trainer's evaluation")
                trainer.args.eval_on_start = False
            self._recorder.has_optimizer = True
            result = train(trainer, *args, **kwargs)
            return self._recorder.stop() if self._recorder.has_trained else result

        def skip_saving_and_evaluating(trainer: Any, *_: Any, **__: Any) -> None:
            if trainer.control.should_evaluate:
                note_held_back(self._folder, "calling", "Trainer's evaluation")
            if trainer.control.should_save:
                note_held_back(self._folder, "calling", "Trainer's checkpoints")

        kind.train = train_and_stop
        _replace(kind, "_maybe_log_save_evaluate", skip_saving_and_evaluating)
        self._trackers(module, "get_reporting_integration_callbacks")
        self._skip(kind, "init_hf_repo")
        self._skip(kind, "push_to_hub")

    def _trackers(self, module: Any, name: str) -> None:
        """Replace the function that turns the names of trackers into a list of them."""

        def none(wanted: Any, *_: Any, **__: Any) -> list[Any]:
            for each in wanted if isinstance(wanted, (list, tuple)) else [wanted]:
                if each and each != "none":
                    note_held_back(self._folder, "tracking", str(getattr(each, "name", each)).lower())
            return []

        _replace(module, name, none)

    def _hub(self, module: Any) -> None:
        def repository(*args: Any, repo_id: str = "", **_: Any) -> Any:
            return module.RepoUrl(repo_id or next(each for each in args if isinstance(each, str)))

        for holder in (module.HfApi, module):
            self._skip(holder, "create_repo", repository)
            for name in ("create_commit", "upload_file", "upload_folder"):
                self._skip(holder, name)

    def _skip(self, holder: Any, name: str, result: Callable[..., Any] = lambda *_, **__: None) -> None:
        """Replace a function that publishes. After the training has begun, what follows it may count on its effect."""

        @wraps(getattr(holder, name))
        def skip(*args: Any, **kwargs: Any) -> Any:
            note_held_back(self._folder, "calling", name)
            return self._recorder.stop() if self._recorder.has_updated else result(*args, **kwargs)

        setattr(holder, name, skip)


def _find_modules_by_name(inspect: Any) -> None:
    """Let `inspect` take a frame's module from its globals.

    It would resolve the path of every module, as torch has it do on import. That is half of all the calls that the
    sandbox must stop.
    """
    search = inspect.getmodule

    @wraps(search)
    def getmodule(object: Any, _filename: str | None = None) -> Any:
        module = sys.modules.get(object.f_globals.get("__name__")) if inspect.isframe(object) else None
        return module if module and vars(module) is object.f_globals else search(object, _filename)

    inspect.getmodule = getmodule


def _replace(holder: Any, name: str, value: Any) -> None:
    """Replace an attribute. Raise `AttributeError` if it is gone, since setting it would then guard nothing."""
    getattr(holder, name)
    setattr(holder, name, value)
