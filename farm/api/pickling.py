"""Packs functions, their arguments and shared objects for workers, and unpacks what comes back."""

import io
import os
import pickle
import pkgutil
import sys
import threading
import types
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from operator import is_
from typing import Any, NamedTuple
from weakref import WeakSet

import cloudpickle

from ..files.blobs import Blob, blob_of
from ..files.digests import DIGEST_BYTES
from ..protocol import BLOB, INLINE_BYTES, MODULES, Entry, Recipe
from ..requests import Call, Code
from ..software.modules import OwnModules

_PLAIN = frozenset((int, float, str, bytes, bool, complex, type(None)))
_SMALL_BYTES = 1000
_met = threading.local()  # the shared objects met while pickling
_sent_classes = WeakSet[type]()


class Shared:
    """Stands for an object in a call's arguments. The function receives the object itself."""

    def __init__(self, value: Any) -> None:
        data, inner = _dumps(value)
        self.blobs = [blob_of("shared", data), *inner]

    def __reduce__(self) -> tuple[Any, ...]:
        getattr(_met, "blobs", []).extend(self.blobs)
        return pkgutil.resolve_name, (f"_farm_shared:blob{self.blobs[0].entry.digest.hex()}",)


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that a call raised: its traceback on the worker."""


class CallError(RuntimeError):
    """A call failed, and left no exception that could be brought back."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            _sent_classes.add(value)
        elif isinstance(name := callable(value) and getattr(value, "__name__", None), str):
            # As after `from random import gauss`. A copy of the generator behind it would give
            # every slot the same numbers.
            for module in "random", "numpy.random":
                if module in sys.modules and vars(sys.modules[module]).get(name) is value:
                    return pkgutil.resolve_name, (f"{module}:{name}",)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    """When a class comes back, cloudpickle would overwrite it with the worker's older copy."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name != "_class_setstate":
            return found
        return lambda kind, state: kind in _sent_classes or found(kind, state)


class _Known(NamedTuple):
    state: list[Any]  # all that its pickle depended on, if that can be told
    code: Code


class Packer:
    def __init__(
        self,
        initializer: Callable[..., object] | None,
        initargs: Sequence[Any],
        modules: OwnModules,
    ) -> None:
        self._modules = modules
        self._common: list[Blob] = []
        self._namespace = _namespace(initializer)
        if initializer:
            data, shared = _dumps((partial(initializer, *initargs), self._probe()))
            self._common = [blob_of("initializer", data), *shared]
        self._of_modules: list[Blob] = []
        self._known: dict[int, _Known] = {}  # by the function's id

    def code(self, function: Callable[..., Any]) -> Code:
        """Pickled anew, unless nothing that would go into the pickle can have changed."""
        state = None if cloudpickle.list_registry_pickle_by_value() else _state(function)
        if self._modules.refresh():
            self._known.clear()
            self._of_modules = _module_blobs(self._modules)
        known = self._known.get(id(function))
        if state and known and len(state) == len(known.state) and all(map(is_, state, known.state)):
            return known.code
        data, shared = _dumps((function, self._probe()))
        blob = blob_of("function", data)
        if known and known.code.recipe.function == blob.entry.digest:
            code = known.code
        else:
            code = Code(_name(function), Recipe(function=blob.entry.digest), {})
            code = _plus(code, [blob, *shared, *self._common, *self._of_modules])
        if len(self._known) > 32:
            self._known.clear()
        self._known[id(function)] = _Known(state or [], code)
        return code

    def call(self, code: Code, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        blobs: list[Blob] = []
        if not kwargs and _PLAIN.issuperset(map(type, args)):
            data = pickle.dumps((args, None), 5)
        else:
            data, blobs = _dumps((args, kwargs))
        if len(data) <= INLINE_BYTES:
            return Call(_plus(code, blobs) if blobs else code, data)
        entry = Entry("arguments", os.urandom(DIGEST_BYTES), len(data), BLOB)
        return Call(_plus(code, [*blobs, Blob(entry, data)]), entry.digest.hex())

    def _probe(self) -> Any:
        """A function whose globals, once unpickled, are those of the initializer's neighbours."""
        return self._namespace and types.FunctionType((lambda: None).__code__, self._namespace)


def _plus(code: Code, blobs: Sequence[Blob]) -> Code:
    recipe = code.recipe._replace(files=[*code.recipe.files, *(blob.entry for blob in blobs)])
    return Code(code.name, recipe, {**code.blobs, **{b.entry.digest: b.data for b in blobs}})


def _module_blobs(modules: OwnModules) -> list[Blob]:
    both = blob_of("path", modules.path_change), blob_of("modules", modules.archive, MODULES)
    return [blob for blob in both if blob.data]


def is_plain(pickled: bytes) -> bool:
    """Whether it is small and names no class or function, so that loading it runs no code."""
    return len(pickled) < _SMALL_BYTES and pickle.STACK_GLOBAL not in pickled


def outcome(reason: str | None, pickled: Any) -> tuple[Any, BaseException | None]:
    """What a call returned, or else what to raise. `reason` says why it failed, if it did."""
    if reason is None:
        try:
            return _loads(pickled or b""), None
        except Exception as error:
            failure = pickle.UnpicklingError(f"the result cannot be unpickled here: {error!r}")
            failure.__cause__ = error
            return None, failure
    text, forms = pickle.loads(pickled) if pickled else ("", [])
    if text and not forms:  # the traceback ends by saying why the exception itself did not come
        reason += text[text.rfind("\nThe exception cannot") :]
    raised: BaseException = CallError(reason)
    for form in forms[::-1]:
        with suppress(Exception):
            raised = _rebuild(_loads(form), raised)
    if text:
        raised.__cause__ = RemoteTraceback(f'\n"""\n{text}"""')
    return None, raised


def _rebuild(form: Any, so_far: BaseException) -> BaseException:
    """From its parts; or as it pickles itself, unless that runs an `__init__` that changes it."""
    if isinstance(form, BaseException):
        return so_far if type(so_far) is type(form) and so_far.args != form.args else form
    kind, args, attributes = form
    error: BaseException = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


def _dumps(value: Any) -> tuple[bytes, list[Blob]]:
    _met.blobs = blobs = list[Blob]()
    try:
        _Pickler(buffer := io.BytesIO(), 5).dump(value)
        return buffer.getvalue(), list({blob.entry: blob for blob in blobs}.values())
    finally:
        del _met.blobs


def _loads(data: bytes) -> Any:
    if b"_class_setstate" in data:
        return _Unpickler(io.BytesIO(data)).load()
    return pickle.loads(data)


def _name(function: Any) -> str:
    function = getattr(function, "func", function)
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}.{named.__qualname__}()".removeprefix("__main__.")


def _namespace(function: Any) -> dict[str, Any] | None:
    return getattr(getattr(function, "func", function), "__globals__", None)


def _state(function: Any) -> list[Any] | None:
    """Every object that its pickle depends on, if none of them can change in place."""
    state, seen = [function], set()
    for value in state:
        kind = type(value)
        if (
            kind in _PLAIN
            or kind in (types.ModuleType, types.CodeType, Shared)
            or id(value) in seen
        ):
            continue
        seen.add(id(value))
        if kind is tuple:
            state += value
        elif _is_importable(value):
            continue
        elif kind is types.FunctionType and not vars(value) and not value.__kwdefaults__:
            namespace = value.__globals__
            state += value.__code__, value.__defaults__
            state += [namespace.get(name) for name in _global_names(value.__code__)]
            try:
                state += [cell.cell_contents for cell in value.__closure__ or ()]
            except ValueError:
                return None
        else:
            return None
    return state


def _is_importable(value: Any) -> bool:
    module = getattr(value, "__module__", None)
    return (
        isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
        and module != "__main__"
        and getattr(sys.modules.get(module or ""), value.__qualname__, None) is value
    )


@lru_cache(256)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    inner = (c for c in code.co_consts if isinstance(c, types.CodeType))
    return (*code.co_names, *(name for c in inner for name in _global_names(c)))
