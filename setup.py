"""Finds the packages. pyproject.toml has all else, but its own search cannot install tools/ under another name."""

from setuptools import find_packages, setup

found = find_packages(include=["pyllama", "pyllama.*", "tools", "tools.*"])
setup(packages=[f"pyllama_{name}" if name.startswith("tools") else name for name in found])
