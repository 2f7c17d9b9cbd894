from helpers import examples


def test_the_failure_before_and_after(capsys):
    (program,) = examples("README.md", "python")
    (diff,) = examples("README.md", "diff")
    (shown,) = examples("README.md", "text")
    removed, *added = [line[1:] for line in diff.splitlines()]
    changed = program.replace(removed, "\n".join(added))

    for code, line in zip([program, changed], shown.splitlines(), strict=True):
        exec(code, {})
        assert capsys.readouterr().out.splitlines()[-1] == line.split(":")[1].strip()
