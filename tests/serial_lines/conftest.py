import os
import select
import tty

import pytest

from hil.harness import wait_until


class Plug:
    """A pseudo-terminal, under a name that can come and go."""

    def __init__(self, link):
        self.link, self._heard = link, b""
        self.descriptor, self._far_end = os.openpty()
        tty.setraw(self._far_end)
        link.symlink_to(os.ttyname(self._far_end))

    def write(self, data):
        while data:
            data = data[os.write(self.descriptor, data) :]

    def heard(self, until=None):
        """All that the gateway has sent, once that holds `until`."""

        def has_it():
            while select.select([self.descriptor], [], [], 0)[0]:
                self._heard += os.read(self.descriptor, 4_096)
            return until is None or until in self._heard

        wait_until(has_it, f"{until} on the port")
        return self._heard

    def unplug(self):
        if self.link.is_symlink():
            self.link.unlink()
            os.close(self.descriptor)
            os.close(self._far_end)


@pytest.fixture
def plug(tmp_path):
    made = []

    def make(name="tty0"):
        made.append(Plug(tmp_path / name))
        return made[-1]

    yield make
    for each in made:
        each.unplug()
