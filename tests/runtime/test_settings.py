import pytest
import yaml
from pydantic import ValidationError

from chipmill.runtime.settings import ClusterSettings, JobQueueSettings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("jobqueue: {system: slurm, walltime: 1:30:00}", "in quotes"),
        ("jobqueue: {system: slurm, memory: '16'}", "with its unit"),
        ("jobqueue: {system: slurm, memory: 0GB}", "with its unit"),
        ("jobqueue: {system: slurm, core: 4}", "Extra inputs"),
        ("{jobqueue: {system: pbs}, scheduler: 'tcp://127.0.0.1:1'}", "keep one"),
        ("{jobqueue: {system: pbs}, backend: cuda}", "set `gpus`"),
        ("{jobqueue: {system: pbs}, workers: 2}", "`jobs` instead"),
        ("dashboard: everywhere", "HOST:PORT"),
        ("dashboard: 70000", "HOST:PORT"),
    ],
)
def test_bad_settings_are_refused(text, message):
    with pytest.raises(ValidationError, match=message):
        ClusterSettings(**yaml.safe_load(text))


@pytest.mark.parametrize("value", [9000, "9000", ":9000"])
def test_a_dashboard_without_a_host_stays_on_loopback(value):
    assert ClusterSettings(dashboard=value).dashboard == "127.0.0.1:9000"


def test_every_setting_is_described():
    fields = {**ClusterSettings.model_fields, **JobQueueSettings.model_fields}
    assert [name for name, field in fields.items() if not field.description] == []
