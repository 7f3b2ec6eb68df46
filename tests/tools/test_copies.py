import shutil

import copies


def test_every_script_is_covered():
    assert sorted(path.stem for path in copies.ALGOS.glob("[a-z]*.py")) == sorted(copies.OWNERS)


def test_copies_equal_their_owners():
    stale = [f"{script}.{name}" for script, name, *_ in copies.find_stale_copies()]
    assert not stale, "edit the owner and run `python tests/copies.py`"


def test_listed_exceptions_really_differ():
    differing = {(script, name) for script, name, *_ in copies.find_differences()}
    assert {(script, name) for script, names in copies.OWN.items() for name in names} <= differing


def test_the_command_carries_an_edit_to_every_copy(tmp_path):
    directory = shutil.copytree(copies.ALGOS, tmp_path / "algos")
    owner = directory / "sac.py"
    owner.write_text(
        owner.read_text("utf-8").replace("Invalid input or configuration", "Invalid input"), "utf-8"
    )
    assert {name for _, name, *_ in copies.find_stale_copies(directory)} == {"RunError"}
    copies.rewrite_copies(directory)
    for script in copies.OWNERS:
        original = (copies.ALGOS / f"{script}.py").read_text("utf-8")
        expected = original.replace("Invalid input or configuration", "Invalid input")
        assert (directory / f"{script}.py").read_text("utf-8") == expected
