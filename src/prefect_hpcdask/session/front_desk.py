"""Answers what workers ask of the flow's machine: its settings, its code and its API."""

import sys
from typing import Any

from prefect_hpcdask.calls.call import Rules
from prefect_hpcdask.remote.api_access import ApiAccess
from prefect_hpcdask.remote.messages import Welcome
from prefect_hpcdask.session.api_relay import ApiRelay
from prefect_hpcdask.session.threads import in_thread
from prefect_hpcdask.session.user_code import UserCode


class FrontDesk:
    def __init__(self, rules: Rules, api: ApiAccess, code: UserCode) -> None:
        self._welcome = Welcome(rules, api, code.listing)
        self._code = code
        self._relay = ApiRelay(api)

    async def answer(self, kind: str, payload: Any) -> Any:
        if kind == "python":
            return tuple(sys.version_info[:2])
        if kind == "welcome":
            return self._welcome
        if kind == "code":
            return await in_thread(self._code.archive)
        return await self._relay.answer(payload)

    async def close(self) -> None:
        await self._relay.close()
