"""Random canvases, as Python source, so that one on which the engines differ can be pasted."""

import itertools
import random

from celery import chain, chord, group


def build(source, tasks):
    """Return the canvas that `source` describes. `tasks` has an `echo`, a `fail` and a `become`."""
    names = {"chain": chain, "chord": chord, "group": group, "embedded": lambda chunks: chunks}
    return eval(source, names | tasks)


def random_call(seed):
    """Return a canvas, and the args and kwargs to start it with."""
    dice = random.Random(seed)
    source = _Writer(dice).canvas(dice.choice([1, 2, 2, 3, 3, 4]))
    return source, dice.choice([[], ["x"], ["x", "y"]]), dice.choice([{}, {}, {}, {"k": "z"}])


class _Writer:
    def __init__(self, dice):
        self._dice, self._numbers = dice, itertools.count(1)

    def canvas(self, depth):
        if depth == 0:
            return self._leaf()
        kinds = {self._pipe: 5, self._chain: 3, self._group: 4, self._chord: 4, self._become: 1}
        return self._pick(kinds)(depth)

    def _pick(self, weights):
        return self._dice.choices(list(weights), list(weights.values()))[0]

    def _part(self, depth):
        return self.canvas(depth - 1 if self._dice.random() < 0.55 else 0)

    def _parts(self, depth, counts):
        return ", ".join(self._part(depth) for _ in range(self._pick(counts)))

    def _pipe(self, depth):
        return f"({' | '.join(self._part(depth) for _ in range(self._pick({2: 2, 3: 1})))})"

    def _chain(self, depth):
        return self._pick({"chain({})": 2, "chain([{}])": 1}).format(
            self._parts(depth, {1: 1, 2: 4, 3: 3})
        )

    def _group(self, depth):
        form = self._pick({"group({})": 2, "group([{}])": 2, "group(x for x in [{}])": 1})
        return form.format(self._parts(depth, {0: 1, 1: 2, 2: 6, 3: 3}))

    def _chord(self, depth):
        header = self._pick({"[{}]": 2, "group([{}])": 1})
        header = header.format(self._parts(depth, {0: 1, 1: 2, 2: 6, 3: 3}))
        return f"chord({header}, {self._part(depth)})"

    def _become(self, depth):
        return f"become.{self._pick({'s': 1, 'si': 1})}(source={self.canvas(depth - 1)!r})"

    def _leaf(self):
        forms = {
            "echo.s({n})": 60,
            "echo.si({n})": 14,
            "echo.s(n={n})": 5,
            "echo.s({n}, k={n})": 5,
            "echo.s({n}).set(link=echo.s())": 2,
            "echo.s({n}).set(link=fail.s(n=0))": 1,
            "echo.s({n}).set(link_error=echo.si())": 1,
            "echo.map([{n}, [{n}]])": 2,
            "echo.map([])": 1,
            "echo.starmap([({n}, 0), ({n},)])": 2,
            "embedded(echo.chunks([({n}, 0), ({n}, 1), ({n}, 2)], 2))": 2,
            "echo.chunks([({n}, 0), ({n}, 1), ({n}, 2)], 2).group()": 2,
            "fail.s(n={n})": 2,
        }
        return self._pick(forms).format(n=next(self._numbers))
