"""What pyproject.toml cannot declare: a package whose modules come from two directories."""

from typing import Any

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

TOOLS = ("report", "skills", "sweep")  # in benchmarks/; installed as `python -m onefile_rl.NAME`
PACKAGE_DIRECTORIES = {"onefile_rl": "algos"} | {
    f"onefile_rl.{name}": f"benchmarks/{name.replace('.', '/')}"
    for name in find_packages("benchmarks", exclude=["timing"])
}


class BuildWithTools(build_py):
    """Adds TOOLS to the modules of `onefile_rl`, whose own directory is algos/."""

    def find_package_modules(self, package: str, package_dir: Any) -> list[tuple[str, str, str]]:
        modules = super().find_package_modules(package, package_dir)
        if package == "onefile_rl":
            modules += [(package, name, f"benchmarks/{name}.py") for name in TOOLS]
        return modules


setup(
    packages=list(PACKAGE_DIRECTORIES),
    package_dir=PACKAGE_DIRECTORIES,
    cmdclass={"build_py": BuildWithTools},
)
