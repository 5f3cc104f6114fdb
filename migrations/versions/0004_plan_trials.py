"""Moves each study's trials out of its progress, into rows."""

import json

import sqlalchemy as sa
from alembic import op

revision, down_revision = "0004", "0003"
_ID = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    of_study = sa.ForeignKey("studies.id", name="fk_plan_trials_study", ondelete="CASCADE")
    plan_trials = op.create_table(
        "plan_trials",
        sa.Column("study", _ID, of_study, nullable=False),
        sa.Column("position", sa.Integer(), nullable=False, autoincrement=False),
        sa.Column("trial", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("study", "position", name="pk_plan_trials"),
    )
    connection = op.get_bind()
    for study in connection.execute(sa.text("SELECT id, progress FROM studies")).all():
        progress = json.loads(study.progress)
        if trials := progress.pop("trials", None):
            rows = [{"study": study.id, "position": at, "trial": json.dumps(each)} for at, each in enumerate(trials)]
            op.bulk_insert(plan_trials, rows)
            change = sa.text("UPDATE studies SET progress = :progress WHERE id = :id")
            connection.execute(change, {"progress": json.dumps(progress), "id": study.id})
