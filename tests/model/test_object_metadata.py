"""Which labels and annotations the ledger reads, and which annotations it stores."""

from gpuledger.model.object_metadata import annotation_detail, metadata_names
from gpuledger.model.settings.schema import Rate, Settings, TeamRule, Telemetry


def test_the_settings_add_the_names_in_their_rules():
    names = metadata_names(
        Settings(
            team=(TeamRule(name_from="namespace_label:org/team"), TeamRule(name="a", match={"annotation:payer": "*"})),
            rate=(Rate(per_gpu_hour=1, match={"node_label:pool": "spot", "label:tier": "low"}),),
            telemetry=Telemetry(annotations=("example.org/*",)),
        )
    )
    assert names.pod_annotations[-2:] == ("example.org/*", "payer")
    assert (names.pod_labels[-1], names.node_labels[-1]) == ("tier", "pool")
    assert set(names.namespace_labels) >= {"org/team", "tier"}


def test_only_the_names_of_unwanted_annotations_are_stored():
    given = {"example.org/costCentre": "7", "vault/token": "secret"}
    assert annotation_detail(given, ("example.org/*",)) == (
        ("annotation_example_org_cost_centre", "7"),
        ("omitted", "vault_token"),
    )


def test_a_manifest_is_not_stored_even_if_everything_is_wanted():
    detail = annotation_detail({"kubectl_kubernetes_io_last_applied_configuration": "secret"}, ("*",))
    assert "secret" not in str(detail)
