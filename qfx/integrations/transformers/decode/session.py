"""Connects one `generate()` call to its captured steps.

transformers passes the facts about a call to several methods in turn, so `_Request` collects them. It then runs each
decode step through the `DecodeSession` that `get_compiled_call` returns, and on CUDA also defers its stop check.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from transformers.generation import GenerationMode

from ....compiler.capture.executors import EXECUTOR_FACTORIES
from ....compiler.library_code import is_library_code
from ....errors import UnsupportedStepError, get_first_line, warn_once
from ....ops import execution_log
from .binding import CacheBinding
from .buffers import choose_capacity, get_cache_length, get_cache_signature, get_decoder_cache
from .diagnostics import REPLAYED, report_decode_path, report_fallback
from .eligibility import check_generate_call, check_model, check_weights
from .snapshot import ModelSnapshot, MutationDetector, forbid_state_changes
from .step import CapturedStep, StepInputs, StepKey, StepPool, expand_encoder_mask, get_pool

# A new capacity has this many free slots, so that a short output needs one capture.
_MIN_FREE_SLOTS = 128


class _CapturePostponed(Exception):
    """The next few steps take the fallback path."""


class DecodeSession:
    """Runs the decode steps of one `generate()` call, and is called like the model.

    The generation loop holds the only reference, so `__del__` restores the cache when the loop ends.
    """

    def __init__(self, model: Any, cache: Any, generation_config: Any, has_user_callbacks: bool) -> None:
        self._model, self._cache, self._has_user_callbacks = model, cache, has_user_callbacks
        self._free_slot_count = min(_MIN_FREE_SLOTS, generation_config.max_new_tokens or _MIN_FREE_SLOTS)
        self._is_cache_returned = generation_config.return_dict_in_generate or hasattr(cache, "_is_user_defined")
        self._binding: CacheBinding | None = None
        self._previous_inputs: StepInputs | None = None
        self._mutation_detector: MutationDetector | None = None
        self._step_count = self._postponed_step_count = 0
        self._has_started = self._has_fallen_back = False
        # A shallow copy of a model shares its hooks, and has methods that are still bound to the original.
        # The prefill shows which of the two is generating.
        self._prefill_models: list[nn.Module] = []
        prefill_models, thread_id = self._prefill_models, threading.get_ident()

        def record_model(module: nn.Module, args: Any) -> None:
            if threading.get_ident() == thread_id:
                prefill_models.append(module)
                hook.remove()

        record_model.is_qfx_observer = True  # type: ignore[attr-defined]
        self._hook = hook = model.register_forward_pre_hook(record_model)

    def __del__(self) -> None:
        self._hook.remove()
        if self._binding is not None:
            self._binding.unbind(keep_contents=self._is_cache_returned)

    def __call__(self, **arguments: Any) -> Any:
        self._step_count += 1
        if not self._has_fallen_back and self._step_count > self._postponed_step_count:
            try:
                inputs, binding = self._prepare_step(arguments)
            except _CapturePostponed:
                pass
            except UnsupportedStepError as error:
                report_fallback(error)
                self._has_fallen_back = True
                if self._binding is not None:
                    self._binding.unbind()
            else:
                logged_model = self._model if execution_log.active_logs else None  # `explain` must see each op
                output = binding.step.run(inputs, self._previous_inputs, binding.length, logged_model)
                binding.length, binding.has_pending_crop, self._previous_inputs = binding.length + 1, False, inputs
                return output
        return self._model(**arguments)

    def _prepare_step(self, arguments: dict[str, Any]) -> tuple[StepInputs, CacheBinding]:
        """Validates the step, and binds the cache to a captured step that has a free slot."""
        if not self._has_started:
            self._start_decoding(arguments)
        elif self._mutation_detector is not None and self._mutation_detector.has_changed():
            state = self._snapshot.state
            self._take_snapshot(needs_check=True)
            if self._snapshot.state != state:
                raise UnsupportedStepError("a callback changed the model between two steps")
        if self._encoder_mask is not None and arguments.get("attention_mask") is self._encoder_mask:
            arguments = arguments | {"attention_mask": self._expanded_encoder_mask}
        inputs, binding = StepInputs(arguments, self._is_encoder_decoder), self._binding
        if inputs.cache is not self._cache:
            raise UnsupportedStepError("the model replaced its cache")
        if binding is not None:
            if not binding.is_active:
                raise UnsupportedStepError("other code accessed the cache between two steps")
            if inputs.signature != binding.step.key.input_signature:
                raise UnsupportedStepError("the shapes or constants of the inputs changed between two steps")
            if binding.length < binding.step.key.capacity:
                inputs.check_padding_mask(binding.length)
                return inputs, binding
            binding.unbind()
        self._binding = None
        self._binding, self._previous_inputs = self._bind_cache(inputs), None
        return inputs, self._binding

    def _start_decoding(self, arguments: dict[str, Any]) -> None:
        self._has_started = True
        if not self._prefill_models:
            raise UnsupportedStepError("the generation loop did not call the model for a prefill")
        checked_model, self._model = self._model, self._prefill_models[0]
        self._take_snapshot(needs_check=self._has_user_callbacks or self._model is not checked_model)
        self._is_encoder_decoder = self._model.config.is_encoder_decoder
        self._encoder_mask = arguments.get("attention_mask") if self._is_encoder_decoder else None
        if self._encoder_mask is not None:
            self._expanded_encoder_mask = expand_encoder_mask(self._encoder_mask, self._model)

    def _take_snapshot(self, needs_check: bool) -> None:
        if needs_check:
            check_model(self._model)
        self._snapshot = ModelSnapshot(self._model)
        self._mutation_detector = MutationDetector(self._snapshot) if self._has_user_callbacks else None

    def _bind_cache(self, inputs: StepInputs) -> CacheBinding:
        length, device = get_cache_length(inputs.cache), inputs.token_ids.device
        inputs.check_padding_mask(length)
        key = StepKey(
            EXECUTOR_FACTORIES[device.type](device),
            choose_capacity(length + max(self._free_slot_count, 2)),  # a capture may run two steps
            inputs.signature,
            get_cache_signature(inputs.cache),
            torch.is_inference_mode_enabled(),
        )
        pool = get_pool(self._model, self._snapshot)
        step = pool.acquire(key)
        # An encoder-decoder model needs a capture for each encoder length, which a short output does not amortize.
        is_short = self._step_count <= key.executor.break_even_step_count
        if step is None and self._is_encoder_decoder and pool.idle_steps and is_short:
            self._postponed_step_count = key.executor.break_even_step_count
            report_fallback(f"a new encoder length is captured only after {self._postponed_step_count} steps")
            raise _CapturePostponed
        step = step or self._capture_step(pool, key, inputs, length)
        step.load_cache(inputs, length)
        report_decode_path(REPLAYED)
        return CacheBinding(get_decoder_cache(inputs.cache), step, length, pool.release)

    def _capture_step(self, pool: StepPool, key: StepKey, inputs: StepInputs, length: int) -> CapturedStep:
        """Captures on a copy of the cache, so a failure leaves the cache unchanged."""
        if reason := pool.failures.get(key):
            raise UnsupportedStepError(reason)
        check_weights(self._model, inputs.token_ids.device)
        try:
            step = self._create_step(pool, key, inputs, length)
            if not pool.is_valid_for(ModelSnapshot(self._model)):
                raise UnsupportedStepError("the model changed during the capture")
        except UnsupportedStepError as error:
            reason = str(error)
            pool.record_failure(key, reason)
        except Exception as error:
            reason = f"its capture failed with {type(error).__name__}: {get_first_line(error)}"
            warn_once(f"generate() does not replay the decode step, and is slower, because {reason}")
            if not isinstance(error, torch.OutOfMemoryError):
                pool.record_failure(key, reason)
        else:
            return step
        raise UnsupportedStepError(reason)

    def _create_step(self, pool: StepPool, key: StepKey, inputs: StepInputs, length: int) -> CapturedStep:
        """Retries once if memory runs out, since the allocator cannot release its cache during a capture."""
        with forbid_state_changes(self._model):
            with contextlib.suppress(torch.OutOfMemoryError):
                return CapturedStep(self._model, key, inputs, length, self._snapshot.storages)
            pool.idle_steps = []
            key.executor.release_cached_memory()
            return CapturedStep(self._model, key, inputs, length, self._snapshot.storages)


class _Request(threading.local):
    """The `generate()` call that this thread started last."""

    is_mode_supported = False
    has_user_callbacks = False
    pending_session: DecodeSession | None = None  # from `prepare_session` to the `take_session` that follows it
    session: weakref.ref[DecodeSession] | None = None


_request = _Request()


def begin_request(mode: GenerationMode) -> None:
    _request.is_mode_supported = mode in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
    _request.has_user_callbacks, _request.session = False, None
    if not _request.is_mode_supported:
        report_fallback(f"the generation mode is {mode.value}, not greedy_search or sample")


def add_callbacks(callbacks: Iterable[Any]) -> None:
    """Notes whether any of the logits processors, stopping criteria or streamers in `callbacks` is user code."""
    for callback in callbacks:
        _request.has_user_callbacks |= not is_library_code(getattr(callback, "_prefix_allowed_tokens_fn", callback))


def prepare_session(model: Any, model_kwargs: dict[str, Any], generation_config: Any) -> bool:
    """Returns whether the call can be replayed. If so, `take_session` returns its session."""
    has_session = _request.session is not None and _request.session() is not None  # a chunked prefill calls twice
    if has_session or not _request.is_mode_supported:
        return False
    try:
        check_generate_call(model, model_kwargs, generation_config)
    except UnsupportedStepError as error:
        report_fallback(error)
        return False
    session = DecodeSession(model, model_kwargs["cache"], generation_config, _request.has_user_callbacks)
    _request.pending_session, _request.session = session, weakref.ref(session)
    return True


def take_session() -> DecodeSession | None:
    session, _request.pending_session = _request.pending_session, None
    return session
