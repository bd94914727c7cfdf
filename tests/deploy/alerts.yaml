rule_files: [../../charts/node-authorizer/files/alerts.yaml]
tests:
- name: a healthy installation, with an old denial
  interval: 1m
  input_series:
  - {series: 'node_authorizer_ledger_ready{instance="a"}', values: 1+0x60}
  - {series: 'node_authorizer_ledger_ready{instance="b"}', values: 0+0x60}
  - {series: 'node_authorizer_decisions_total{outcome="allow", reason=""}', values: 0+9x60}
  - {series: 'node_authorizer_decisions_total{outcome="retry", reason="machine-not-ready"}', values: 0+9x60}
  - {series: 'node_authorizer_decisions_total{outcome="deny", reason="malformed-request"}', values: 0+9x60}
  - {series: 'node_authorizer_decisions_total{outcome="deny", reason="already-registered"}', values: 0+9x60}
  - {series: 'node_authorizer_decisions_total{outcome="deny", reason="revoked"}', values: 1+0x60}
  - {series: 'node_authorizer_cloud_calls_total{api="ec2", result="ok"}', values: 0+9x60}
  - {series: 'node_authorizer_downloads_total{result="busy"}', values: 0+9x60}
  - {series: node_authorizer_reload_failed, values: 0+0x60}
  - {series: node_authorizer_restart_needed, values: 0+0x60}
  - {series: 'node_authorizer_certificate_expiry_timestamp_seconds{certificate="server"}', values: 1296000+0x60}
  - {series: node_authorizer_machines_held, values: 0+0x60}
  - {series: 'node_authorizer_nodes_reviewed{finding="held"}', values: 0+0x60}
  - {series: 'node_authorizer_nodes_reviewed{finding="drifted"}', values: 0+0x20 5+0x40}
  - {series: 'node_authorizer_decisions_total{outcome="retry", reason="not-vouched"}', values: 0+0x44 0+9x15}
  - {series: 'node_authorizer_decisions_total{outcome="retry", reason="approval-pending"}', values: 0+0x44 0+9x15}
  - {series: 'node_authorizer_csr_verdicts_total{outcome="allow"}', values: 0+9x60}
  - {series: 'node_authorizer_csr_verdicts_total{outcome="deny", reason="WrongNode"}', values: 0+0x33 1+0x26}
  - {series: node_authorizer_csr_backlog, values: 0+0x40 900+0x8 0+0x10}
  - {series: node_authorizer_watch_broken, values: 0+0x47 1+0x2 0+0x10}
  - {series: node_authorizer_records_unreadable, values: 0+0x60}
  - {series: node_authorizer_reconcile_failures, values: 0+0x40 20+0x10 0+0x8}
  - {series: node_authorizer_webhook_calls_total, values: 0+0x60}
  - {series: 'node_authorizer_api_servers{layer="policy", state="off"}', values: 0+0x47 1+0x1 0+0x11}
  - {series: 'node_authorizer_api_servers{layer="policy", state="enforced"}', values: 3+0x60}
  - {series: 'node_authorizer_api_servers{layer="authorization-webhook", state="off"}', values: 3+0x60}
  - {series: 'node_authorizer_api_servers{layer="authorization-webhook", state="enforced"}', values: 0+0x60}
  - {series: 'node_authorizer_api_servers{layer="policy", state="unknown"}', values: 0+0x40 1+0x20}
  - {series: node_authorizer_revocations_without_record, values: 0+0x60}
  - {series: node_authorizer_settings_rejected_total, values: 3+0x60}
  - {series: node_authorizer_kubelet_failures_total, values: 0+0x20 1+0x40}
  - {series: node_authorizer_log_lines_lost_total, values: 3+0x60}
  - {series: node_authorizer_nodes_renewal_overdue, values: 0+0x40 1+0x10 0+0x8}
  - {series: node_authorizer_nodes_without_renewal, values: 0+0x40 1+0x10 0+0x8}
  - {series: node_authorizer_clock_skew_seconds, values: 2+0x60}
  - {series: node_authorizer_time_seconds, values: 1+60x60}
  promql_expr_test:
  - {expr: 'ALERTS{alertstate="firing"}', eval_time: 50m, exp_samples: []}

- name: everything wrong
  interval: 1m
  input_series:
  - {series: 'node_authorizer_api_servers{layer="policy", state="off"}', values: 1+0x60}
  - {series: 'node_authorizer_api_servers{layer="authorization-webhook", state="off"}', values: 0+0x5 1+0x54}
  - {series: 'node_authorizer_api_servers{layer="authorization-webhook", state="enforced"}', values: 1+0x5 0+0x54}
  - {series: 'node_authorizer_api_servers{layer="policy", state="unknown"}', values: 1+0x60}
  - {series: node_authorizer_revocations_without_record, values: 1+0x60}
  - {series: node_authorizer_ledger_ready, values: 0+0x60}
  - {series: 'node_authorizer_decisions_total{outcome="retry", reason="cloud-unavailable"}', values: 0+1x60}
  - {series: 'node_authorizer_decisions_total{outcome="retry", reason="missing-region-certificate"}', values: 0+1x60}
  - {series: 'node_authorizer_decisions_total{outcome="deny", reason="no-rule-matched"}', values: _x24 1+0x30}
  - {series: 'node_authorizer_cloud_calls_total{api="ec2", result="throttled"}', values: 0+1x60}
  - {series: 'node_authorizer_downloads_total{result="missing"}', values: 0+1x60}
  - {series: node_authorizer_reload_failed, values: 1+0x60}
  - {series: node_authorizer_restart_needed, values: 0+0x60}
  - {series: 'node_authorizer_certificate_expiry_timestamp_seconds{certificate="signer"}', values: 1296000+0x60}
  - {series: node_authorizer_machines_held, values: 0+0x20 20+0x40}
  - {series: 'node_authorizer_nodes_reviewed{finding="held"}', values: 0+0x20 20+0x40}
  - {series: 'node_authorizer_nodes_reviewed{finding="denied"}', values: 2+0x60}
  - {series: 'node_authorizer_nodes_reviewed{finding="drifted"}', values: 2+0x70}
  - {series: 'node_authorizer_decisions_total{outcome="retry", reason="not-vouched"}', values: 0+1x60}
  - {series: 'node_authorizer_decisions_total{outcome="retry", reason="approval-pending"}', values: 0+1x60}
  - {series: 'node_authorizer_csr_verdicts_total{outcome="deny", reason="NoLongerAdmitted"}', values: 0+2x60}
  - {series: 'node_authorizer_csr_verdicts_total{outcome="allow", reason="SignerFailed"}', values: 0+0x10 1+0x50}
  - {series: node_authorizer_csr_backlog, values: 1+1x60}
  - {series: node_authorizer_watch_broken, values: 1+0x60}
  - {series: node_authorizer_records_unreadable, values: 1+0x60}
  - {series: node_authorizer_reconcile_failures, values: 1+0x60}
  - {series: 'node_authorizer_webhook_calls_total{instance="a"}', values: 0+9x60}
  - {series: 'node_authorizer_webhook_calls_total{instance="b"}', values: 0+0x60}
  - {series: node_authorizer_settings_rejected_total, values: 0+0x20 1+0x40}
  - {series: node_authorizer_kubelet_failures_total, values: 0+1x70}
  - {series: node_authorizer_log_lines_lost_total, values: 0+0x20 0+9x40}
  - {series: node_authorizer_nodes_renewal_overdue, values: 1+0x60}
  - {series: node_authorizer_nodes_without_renewal, values: 1+0x60}
  - {series: 'node_authorizer_clock_skew_seconds{instance="a"}', values: -330+0x60}
  - {series: 'node_authorizer_time_seconds{instance="b"}', values: 330+60x60}
  promql_expr_test:
  - {expr: 'ALERTS{alertstate="firing"}', eval_time: 3m, exp_samples: []}
  - expr: count by (alertname) (ALERTS{alertstate="firing"})
    eval_time: 30m
    exp_samples:
    - {labels: '{alertname="NodeAuthorizerUnavailable"}', value: 1}
    - {labels: '{alertname="NodeAuthorizerJoinsFailing"}', value: 1}
    - {labels: '{alertname="NodeAuthorizerMachinesDenied"}', value: 1}
    - {labels: '{alertname="NodeAuthorizerRegionNotTrusted"}', value: 1}
    - {labels: '{alertname="NodeAuthorizerClientMissing"}', value: 1}
    - {labels: '{alertname="NodeAuthorizerCloudThrottled"}', value: 1}
    - {labels: '{alertname="NodeAuthorizerConfigNotLive"}', value: 1}
    - {labels: '{alertname="NodeAuthorizerCertificateExpiring"}', value: 1}
    - {labels: '{alertname="NodeAuthorizerMachinesHeld"}', value: 1}
    - {labels: '{alertname="NodeAuthorizerDenyRuleHeld"}', value: 1}
    - {labels: '{alertname="NodeAuthorizerNodesNoLongerAdmitted"}', value: 1}
    - {labels: '{alertname="NodeAuthorizerMachinesNotVouched"}', value: 1}
    - {labels: '{alertname="NodeAuthorizerMachinesAwaitApproval"}', value: 1}
    - {labels: '{alertname="NodeAuthorizerRenewalsDenied"}', value: 1}
    - {labels: '{alertname="NodeAuthorizerCsrsWaiting"}', value: 1}
    - {labels: '{alertname="NodeAuthorizerCsrsNotSigned"}', value: 1}
    - {labels: '{alertname="NodeAuthorizerWatchBroken"}', value: 1}
    - {labels: '{alertname="NodeAuthorizerRecordUnreadable"}', value: 1}
    - {labels: '{alertname="NodeAuthorizerReconcileFailing"}', value: 1}
    - {labels: '{alertname="NodeAuthorizerEnforcementLapsed"}', value: 2}
    - {labels: '{alertname="NodeAuthorizerEnforcementUnknown"}', value: 1}
    - {labels: '{alertname="NodeAuthorizerRevocationsLost"}', value: 1}
    - {labels: '{alertname="NodeAuthorizerWebhookNotAsked"}', value: 1}
    - {labels: '{alertname="NodeAuthorizerSettingsRejected"}', value: 1}
    - {labels: '{alertname="NodeAuthorizerKubeletsFailing"}', value: 1}
    - {labels: '{alertname="NodeAuthorizerLogLinesLost"}', value: 1}
    - {labels: '{alertname="NodeAuthorizerRenewalOverdue"}', value: 1}
    - {labels: '{alertname="NodeAuthorizerNodesWithoutRenewal"}', value: 1}
    - {labels: '{alertname="NodeAuthorizerClockSkew"}', value: 2}
  - expr: count(ALERTS{alertstate="firing", alertname="NodeAuthorizerNodesDrifted"})
    eval_time: 65m
    exp_samples: [{labels: '{}', value: 1}]
