"""Runs checks as a unit's server would run: as its user, with its variables."""

from __future__ import annotations

import contextlib
import os
import pwd

from servedeck.backends.agent.installs.site import Site


class UnitSite(Site):
    """The node, as a unit's user sees it."""

    def __init__(self, env: dict[str, str], cwd: str, user: str) -> None:
        super().__init__(env, cwd)
        self._account = None
        with contextlib.suppress(KeyError):
            self._account = pwd.getpwuid(int(user)) if user.isdigit() else pwd.getpwnam(user)

    @property
    def home(self) -> str:
        return self._account.pw_dir if self._account else super().home

    def run(self, argv: list[str], timeout: float, env: dict[str, str], cwd: str) -> tuple[int | None, str]:
        """Root switches to the unit's user first. That user can change the interpreter, so root must not run it."""
        account = self._account
        if account is None or os.geteuid() != 0:
            return super().run(argv, timeout, env, cwd)
        become = ["setpriv", f"--reuid={account.pw_uid}", f"--regid={account.pw_gid}", "--init-groups"]
        return super().run([*become, *argv], timeout, {"HOME": account.pw_dir, **env}, cwd)
