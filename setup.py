"""`perf` and `autotune` lie at the top of the checkout, and are installed inside tkernels."""

from setuptools import find_packages, setup

TOOLS = ("perf", "autotune")

setup(
    packages=[
        *find_packages(include=["tkernels*"]),
        *(f"tkernels.{name}" for name in find_packages(include=[f"{tool}*" for tool in TOOLS])),
    ],
    package_dir={"tkernels": "tkernels", **{f"tkernels.{tool}": tool for tool in TOOLS}},
)
