"""Deliver a stored batch as its collator made it: with its NumPy arrays, and in its own classes.

A queue gives only a class's name. It is looked for among the namedtuples and dataclasses that this process
has already, and an instance is filled without calling the class. So no name gets anything imported or run.
"""

import dataclasses
import sys
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch.nn.utils.rnn import PackedSequence

from ..common.extras import require
from ..common.format.collated import StoredBatch
from ..common.format.trees import HUGGING_FACE, Label
from ..consumer.device import Device, pinned_copy, plain_container


class FaithfulDevice(Device):
    """With `pins`, tensors that stay on the CPU go into pinned memory."""

    def __init__(self, device: str | int | torch.device, *, pins: bool) -> None:
        super().__init__(device)
        self._place = pinned_copy if pins and self.device.type == "cpu" else self.move
        self._classes: dict[tuple[Any, ...], type | None] = {}

    def unpack(self, stored: StoredBatch) -> Any:
        return stored.unpack(self._place, self._restore, keep_arrays=True)

    def _restore(self, label: Label, fields: dict[Any, Any]) -> Any:
        if label.kind == "mapping":
            is_theirs = label.name in HUGGING_FACE
            return (getattr(require("transformers", "hf"), label.name) if is_theirs else OrderedDict)(
                fields
            )
        key = (label, *fields)
        if key not in self._classes:
            self._classes[key] = None if label.kind == "numpy" else _find_class(label, tuple(fields))
        if (cls := self._classes[key]) is None:
            return plain_container(label, fields)
        if issubclass(cls, tuple):
            if cls is PackedSequence:  # torch needs this one field on the CPU.
                fields["batch_sizes"] = fields["batch_sizes"].cpu()
            return tuple.__new__(cls, fields.values())
        value: Any = object.__new__(cls)
        for name, item in fields.items():
            if name in value.__dataclass_fields__:
                object.__setattr__(value, name, item)
            else:
                vars(value)[name] = item
        return value


def _find_class(label: Label, names: tuple[str, ...]) -> type | None:
    """Return the class of this name and these fields, at best the one that its module now calls so."""

    def fits(cls: Any) -> bool:
        if not isinstance(cls, type) or type.__getattribute__(cls, "__qualname__") != label.name:
            return False
        if label.kind == "namedtuple":
            return issubclass(cls, tuple) and getattr(cls, "_fields", None) == names
        return dataclasses.is_dataclass(cls) and {f.name for f in dataclasses.fields(cls) if f.init} <= {
            *names
        }

    named: Any = sys.modules.get(label.module)
    for part in label.name.split("."):
        named = getattr(named, "__dict__", {}).get(part)
    if fits(named):
        return cast(type, named)
    # It was defined inside a function, or the producers know its module by another name.
    found = list(filter(fits, _subclasses(tuple if label.kind == "namedtuple" else object)))
    return max(reversed(found), key=lambda cls: cls.__module__ == label.module, default=None)


def _subclasses(cls: type) -> Iterator[type]:
    own: type
    for own in type.__subclasses__(cls):
        yield own
        yield from _subclasses(own)
