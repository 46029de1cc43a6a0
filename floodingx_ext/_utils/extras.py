"""How to get an extra, whichever way the package was installed."""


def install_advice(extra: str) -> str:
    # Not by the bare name, which pip may look up on PyPI, where the package is not.
    return (
        f"Install again with the extra [{extra}]: pip install '.[{extra}]' in the checkout, "
        f"'FILE.whl[{extra}]' for a wheel, or 'floodingx_ext[{extra}] @ git+URL'."
    )
