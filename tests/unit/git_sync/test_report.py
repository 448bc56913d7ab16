"""The collection of git denials for commands that share a private git directory."""

from support.marks import require_platform

require_platform("linux")

from stockade.git_sync.report import Report


def test_denial_is_reported_to_each_overlapping_command():
    report = Report("/repo/.git")
    first_mark = second_mark = report.mark
    report.add("refs/heads/main", "rejected")
    assert len(report.since(second_mark)) == 1
    later_mark = report.mark
    assert [denial.rule for denial in report.since(first_mark)] == ["rejected"]
    assert report.since(later_mark) == []
