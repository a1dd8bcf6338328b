"""A container's `resources`: from what people write to what Kubernetes reads, and to numbers."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from prefect_hpcdask.errors import SettingsError

Resources = dict[str, dict[str, str]]

_FACTORS: dict[str, Decimal | int] = {
    "m": Decimal("0.001"),
    "": 1,
    **{unit: 1000**power for power, unit in enumerate("kMGTP", 1)},
    **{f"{unit}i": 1024**power for power, unit in enumerate("KMGTP", 1)},
}
_SIZE_UNITS = {unit.lower(): unit for unit in _FACTORS if unit != "m"} | {"m": "M"}
_QUANTITY = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,9})?|\.[0-9]{1,9}) ?([A-Za-z]*)")
_SIZES = ("memory", "ephemeral-storage")
# Python with Dask does not start in less, so a smaller number lacks its unit.
_SMALLEST_SIZE = 2**24


def amount(quantity: str) -> Decimal:
    """The number that a quantity in Kubernetes' notation stands for. Raises `ValueError`."""
    match = _QUANTITY.fullmatch(quantity)
    if not match or match[2] not in _FACTORS:
        raise ValueError(f"{quantity!r} is not a quantity")
    return Decimal(match[1]) * _FACTORS[match[2]]


def size_quantity(nbytes: int) -> str:
    for unit in ("Gi", "G", "Mi", "M"):
        if nbytes % _FACTORS[unit] == 0:
            return f"{nbytes // _FACTORS[unit]}{unit}"
    return str(nbytes)


def read_resources(key: str, value: Any) -> Resources:
    example = '{"requests": {"cpu": 2}, "limits": {"memory": "4Gi"}}'
    if not isinstance(value, Mapping):
        raise SettingsError(f"{key} must be a mapping such as {example}, not {value!r}.")
    resources: Resources = {}
    for section, amounts in value.items():
        if section not in ("requests", "limits") or not isinstance(amounts, Mapping):
            raise SettingsError(
                f"{key}.{section} is not understood. {key} holds a mapping of requests and "
                f"one of limits, as in {example}."
            )
        resources[section] = {
            name: _read_quantity(f"{key}.{section}.{name}", str(name), quantity)
            for name, quantity in amounts.items()
        }
    for name, limit in resources.get("limits", {}).items():
        request = resources.get("requests", {}).get(name, limit)
        if amount(request) > amount(limit):
            raise SettingsError(
                f"{key}.requests.{name} ({request}) is above {key}.limits.{name} ({limit}). "
                "Raise the limit or lower the request."
            )
    return resources


def _read_quantity(key: str, name: str, value: Any) -> str:
    text = str(value).strip()
    if name in _SIZES or name.startswith("hugepages-"):
        return _read_size(key, text)
    if name != "cpu" and "/" not in name:
        raise SettingsError(
            f"{key} is not a Kubernetes resource. Use cpu, memory, ephemeral-storage, or a name "
            "with its vendor, such as nvidia.com/gpu."
        )
    match = _QUANTITY.fullmatch(text)
    if name == "cpu" and match and match[2] in ("", "m"):
        return match[1] + match[2]
    if name == "cpu":
        raise SettingsError(f'{key} is {value!r}. Give cores, such as 2, 0.5 or "500m".')
    if not match or match[2] not in _FACTORS or amount(text) % 1:
        raise SettingsError(f"{key} is {value!r}. Give a whole number.")
    return match[1] + match[2]


def _read_size(key: str, text: str) -> str:
    match = _QUANTITY.fullmatch(text)
    if match and match[2] == "m":
        raise SettingsError(
            f'{key} is "{text}", and Kubernetes reads m as a thousandth of a byte. '
            f'Did you mean "{match[1]}Mi"?'
        )
    unit = _SIZE_UNITS.get(match[2].lower().removesuffix("b")) if match else None
    if not match or unit is None:
        raise SettingsError(f'{key} is "{text}". Give a size, such as "4Gi" or "500MB".')
    quantity = match[1] + unit
    if (not unit or key.endswith(".memory")) and amount(quantity) < _SMALLEST_SIZE:
        raise SettingsError(
            f'{key} is "{text}", which is only {amount(quantity):,.0f} bytes. '
            f'Give it a unit that fits, such as "{match[1]}Mi" or "{match[1]}Gi".'
        )
    return quantity
