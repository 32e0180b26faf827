"""Whether helpers help right now.

That depends on how far apart the cores are and on what else they are doing, which changes by the
second. So steps go in a cycle: a few alone, a few with help, and then many in the faster way.
"""

_MILLISECOND = 45_000_000  # on one core, in the units of `kernels.work`
_ALWAYS_HELPED = 2 * _MILLISECOND  # a step this long
# The phases. A core that was asleep is slow for some milliseconds, so helpers warm up untimed.
_ALONE, _WARMING, _HELPED, _FASTER = range(4)
_MILLISECONDS = (2, 5, 5, 400)


class Trials:
    """The place in that cycle. It carries over from call to call, so short runs take part too."""

    def __init__(self, work_per_step: int) -> None:
        self._is_settled = work_per_step >= _ALWAYS_HELPED
        self._lengths = [-(-time * _MILLISECOND // work_per_step) for time in _MILLISECONDS]
        self._seconds = [0.0] * len(self._lengths)  # per step
        self._phase, self._taken = _ALONE, 0

    def next_stretch(self, most: int) -> tuple[int, bool]:
        """How many steps to take next, and whether with help."""
        if self._is_settled:
            return most, True
        phase, seconds = self._phase, self._seconds
        helped = seconds[_HELPED] < seconds[_ALONE] if phase == _FASTER else phase != _ALONE
        return max(1, min(most, self._lengths[phase] - self._taken)), helped

    def note(self, steps: int, seconds: float) -> None:
        phase, earlier = self._phase, self._taken
        self._seconds[phase] = (self._seconds[phase] * earlier + seconds) / (earlier + steps)
        self._taken = earlier + steps
        if self._taken >= self._lengths[phase]:
            self._phase, self._taken = (phase + 1) % len(self._lengths), 0
