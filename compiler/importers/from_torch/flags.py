"""Finds the argument by which a call of PyTorch is told whether it is training."""

import re
from dataclasses import dataclass
from typing import Any

_DROPOUT = re.compile(r"(feature_)?dropout([123]d)?_?")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_KEYWORDS = ("training", "train", "use_input_stats")


@dataclass
class Flag:
    """That argument, which is `holder[place]`.

    share: how much a dropout or a recurrent layer drops if it is set.
    statistics: the running mean and variance that a norm moves if it is set.
    """

    holder: Any
    place: int | str
    share: Any = 0
    statistics: tuple[Any, ...] = ()

    @property
    def value(self) -> Any:
        return self.holder[self.place]

    @value.setter
    def value(self, value: Any) -> None:
        self.holder[self.place] = value

    def drop_nothing(self) -> None:
        """Sets the call's share to 0. By position, that comes just before the flag."""
        if isinstance(self.place, int):
            self.holder[self.place - 1] = 0.0
        else:
            self.holder["p"] = 0.0


def training_flag(name: str, args: list[Any], kwargs: dict[str, Any]) -> Flag | None:
    """The flag in a call of the function of this name, if it is given one that makes a difference."""
    keyword = next((each for each in _KEYWORDS if each in kwargs), None)

    def given(place: int, own: str) -> Any:
        return args[place] if place < len(args) else kwargs.get(own)

    def flag(place: int, **facts: Any) -> Flag | None:
        return Flag(kwargs, keyword, **facts) if keyword else Flag(args, place, **facts) if place < len(args) else None

    if _DROPOUT.fullmatch(name):
        return flag(2, share=given(1, "p"))
    if name in _RECURRENT:
        place = 6 if isinstance(given(3, "has_biases"), bool) else 7  # packed data comes with one more argument
        return flag(place, share=given(place - 1, "dropout"))
    if name in ("batch_norm", "instance_norm"):
        first = 3 if len(args) > 8 else 1  # `torch` has the weight and the bias first, unlike `torch.nn.functional`
        statistics = given(first, "running_mean"), given(first + 1, "running_var")
        return None if statistics[0] is None else flag(5, statistics=statistics)
    return None
