"""Reading git's files, which a sandbox may have written."""

from plugbox.sandbox.git import linked_repository


def test_a_submodule_is_found_behind_any_number_of_blank_lines(tmp_path):
    (tree := tmp_path / "tree").mkdir()
    (repository := tmp_path / "repository").mkdir()
    (tree / ".git").write_text("gitdir: ../repository\n")
    (repository / "config").write_text("[core]" + "\n" * 900_000 + "bare = false\n\tworktree = ../tree\n")
    assert linked_repository(tree) == repository
