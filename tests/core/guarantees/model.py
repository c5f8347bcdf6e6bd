"""What the tables would hold if the successful commits had run serially."""

from dataclasses import dataclass, field

from tests.support.steps import OTHER, TABLE

REPLACED, APPENDED = TABLE, OTHER


@dataclass(eq=False)
class Run:
    """A run of one step, which reads the source and then makes each of `writes`."""

    order: int
    run_group: int
    keys: tuple[str, ...]
    writes: tuple[str, ...]
    source: int
    """The source's version when its first attempt started."""
    number: int = 0
    attempts: list = field(default_factory=list)

    def get_scopes(self, dataset):
        """Returns the sets of rows in which its writes conflict with those of other runs."""
        return [
            (dataset, key, self.run_group if dataset == APPENDED else None) for key in self.keys
        ]


@dataclass(eq=False)
class Commit:
    run: Run
    code: str
    number: int
    scopes: list
    is_undone: bool = False

    @property
    def value(self):
        return format_value(self.run.order, self.code, self.run.source, self.number)


def format_value(order, code, source, number):
    return f"run {order}, code {code}, source {source}, commit {number}"


class Model:
    def __init__(self):
        self.commits = []

    def get_visible_commits(self, scope):
        """Returns the commits whose rows are in `scope`."""
        visible = []
        for commit in self.commits:
            if scope in commit.scopes and not commit.is_undone:
                kept = [
                    earlier
                    for earlier in visible
                    if (earlier.run, earlier.code) == (commit.run, commit.code)
                    and earlier.number < commit.number
                ]
                visible = [*kept, commit]
        return visible

    def apply_commit(self, run, code, dataset, number):
        scopes = [
            scope
            for scope in run.get_scopes(dataset)
            if all(commit.run.order <= run.order for commit in self.get_visible_commits(scope))
        ]
        self.commits.append(Commit(run, code, number, scopes))

    def undo_run(self, run, dataset):
        for commit in self.commits:
            if commit.run is run and set(commit.scopes) <= set(run.get_scopes(dataset)):
                commit.is_undone = True

    def has_later_write(self, run, scope):
        return any(
            scope in commit.scopes and commit.run.order > run.order for commit in self.commits
        )

    def get_rows(self, dataset):
        scopes = {
            scope for commit in self.commits for scope in commit.scopes if scope[0] == dataset
        }
        return sorted(
            (scope[1], commit.value)
            for scope in scopes
            for commit in self.get_visible_commits(scope)
        )
