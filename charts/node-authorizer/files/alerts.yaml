groups:
- name: node-authorizer
  rules:
  - alert: NodeAuthorizerUnavailable
    expr: absent(node_authorizer_ledger_ready == 1)
    for: 5m
    labels: {severity: critical}
    annotations: {summary: "No replica is up with a ledger, so no node can join."}
  - alert: NodeAuthorizerJoinsFailing
    expr: |
      sum by (reason) (rate(node_authorizer_decisions_total{reason=~".*-unavailable|tokens-unsafe|policy-error|server-error"}[5m])) > 0
    for: 10m
    labels: {severity: critical}
    annotations: {summary: "Joins keep failing with {{ $labels.reason }}. The server's log has the cause."}
  - alert: NodeAuthorizerMachinesDenied
    # A series begins at its first denial, which `increase` alone would miss. A kops node gets already-registered at
    # every reboot.
    expr: |
      sum by (reason) (
        increase(node_authorizer_decisions_total{outcome="deny", reason!~"malformed-request|too-large|already-registered"}[15m]) > 0
        or (node_authorizer_decisions_total{outcome="deny", reason!~"malformed-request|too-large|already-registered"} unless node_authorizer_decisions_total offset 15m)
      )
    labels: {severity: warning}
    annotations: {summary: "A machine was denied with {{ $labels.reason }}. `node-authorizer why` says more."}
  - alert: NodeAuthorizerMachinesAwaitApproval
    expr: sum(rate(node_authorizer_decisions_total{reason="approval-pending"}[5m])) > 0
    for: 15m
    labels: {severity: info}
    annotations: {summary: "Machines are waiting for approval. `node-authorizer nodes pending` lists them."}
  - alert: NodeAuthorizerRegionNotTrusted
    expr: sum(rate(node_authorizer_decisions_total{reason="missing-region-certificate"}[5m])) > 0
    for: 10m
    labels: {severity: warning}
    annotations: {summary: "Instances are calling from a region whose AWS certificate is not pinned."}
  - alert: NodeAuthorizerClientMissing
    expr: sum(rate(node_authorizer_downloads_total{result="missing"}[5m])) > 0
    for: 10m
    labels: {severity: warning}
    annotations: {summary: "Machines are asking for a node-join that the image lacks, and cannot join without it."}
  - alert: NodeAuthorizerCloudThrottled
    expr: sum by (api) (rate(node_authorizer_cloud_calls_total{result="throttled"}[5m])) > 0
    for: 15m
    labels: {severity: warning}
    annotations: {summary: "The cloud keeps throttling calls to {{ $labels.api }}."}
  - alert: NodeAuthorizerConfigNotLive
    expr: node_authorizer_reload_failed + node_authorizer_restart_needed > 0
    for: 10m
    labels: {severity: warning}
    annotations: {summary: "A replica's config is bad, or waits for a restart."}
  - alert: NodeAuthorizerCertificateExpiring
    # The server renews a certificate of its own 15 days before the end, and a CA takes longer to replace.
    expr: |
      node_authorizer_certificate_expiry_timestamp_seconds{certificate="server"} - time() < 7 * 86400
      or node_authorizer_certificate_expiry_timestamp_seconds{certificate!="server"} - time() < 60 * 86400
    for: 10m
    labels: {severity: warning}
    annotations: {summary: "The {{ $labels.certificate }} certificate expires soon."}
  - alert: NodeAuthorizerMachinesHeld
    expr: max(node_authorizer_machines_held) > 0
    labels: {severity: critical}
    annotations: {summary: "The cloud does not list machines that seem to be running. `node-authorizer doctor` names them."}
  - alert: NodeAuthorizerDenyRuleHeld
    expr: max(node_authorizer_nodes_reviewed{finding="held"}) > 0
    labels: {severity: critical}
    annotations: {summary: "The config would refuse too many running nodes, so they go on renewing. `node-authorizer status` says more."}
  - alert: NodeAuthorizerNodesNoLongerAdmitted
    expr: max by (finding) (node_authorizer_nodes_reviewed{finding=~"denied|refused|undecided"}) > 0
    for: 15m
    labels: {severity: warning}
    annotations: {summary: "Nodes on record would be {{ $labels.finding }} at their next renewal. `node-authorizer status` names them."}
  - alert: NodeAuthorizerNodesDrifted
    expr: max(node_authorizer_nodes_reviewed{finding="drifted"}) > 0
    for: 1h
    labels: {severity: info}
    annotations: {summary: "A join would give some nodes another rule or label. `node-authorizer status` names them."}
  - alert: NodeAuthorizerMachinesNotVouched
    # A new machine is told to retry for a short while, until its provisioner's object names it.
    expr: sum(rate(node_authorizer_decisions_total{reason="not-vouched"}[2m])) > 0
    for: 15m
    labels: {severity: warning}
    annotations: {summary: "Machines that match a rule keep asking, and no provisioner lists them. `node-authorizer why` names them."}
  - alert: NodeAuthorizerRenewalsDenied
    # A kubelet asks with a tenth to three tenths of its certificate's life left.
    expr: sum by (reason) (rate(node_authorizer_csr_verdicts_total{outcome="deny"}[15m])) > 0
    for: 20m
    labels: {severity: critical}
    annotations: {summary: "Kubelets' CSRs keep being denied with {{ $labels.reason }}, so their certificates will expire."}
  - alert: NodeAuthorizerCsrsWaiting
    expr: min_over_time(node_authorizer_csr_backlog[10m]) > 0
    for: 10m
    labels: {severity: critical}
    annotations: {summary: "CSRs are waiting for a verdict or for a signer. The server's log has the cause."}
  - alert: NodeAuthorizerCsrsNotSigned
    expr: sum(rate(node_authorizer_csr_verdicts_total{reason="SignerFailed"}[1h])) > 0
    for: 5m
    labels: {severity: warning}
    annotations: {summary: "The server could not sign CSRs, and left them to the controller manager. `node-authorizer why` has the cause."}
  - alert: NodeAuthorizerWatchBroken
    expr: node_authorizer_watch_broken > 0
    for: 5m
    labels: {severity: critical}
    annotations: {summary: "A replica cannot follow {{ $labels.resource }}."}
  - alert: NodeAuthorizerRecordUnreadable
    expr: max(node_authorizer_records_unreadable) > 0
    for: 5m
    labels: {severity: warning}
    annotations: {summary: "A NodeJoin cannot be read, so its node cannot join, and may not be cut off. `node-authorizer doctor` names it."}
  - alert: NodeAuthorizerReconcileFailing
    expr: max(node_authorizer_reconcile_failures) > 0
    for: 20m
    labels: {severity: warning}
    annotations: {summary: "Some machines cannot be checked, or their Nodes or tokens cannot be updated. `node-authorizer doctor` names them."}
  - alert: NodeAuthorizerEnforcementLapsed
    # The authorization webhook is optional, so it counts only in a cluster that has had it in the last week.
    expr: |
      max by (layer) (node_authorizer_api_servers{state="off", layer!="authorization-webhook"}) > 0
      or max by (layer) (node_authorizer_api_servers{state="off"}) > 0
        and max by (layer) (max_over_time(node_authorizer_api_servers{state="enforced"}[7d])) > 0
    for: 5m
    labels: {severity: critical}
    annotations: {summary: "An API server does not enforce the {{ $labels.layer }}. `node-authorizer status` says which."}
  - alert: NodeAuthorizerEnforcementUnknown
    expr: min(node_authorizer_api_servers{state="unknown"}) > 0
    for: 20m
    labels: {severity: warning}
    annotations: {summary: "No replica can check every API server. `node-authorizer doctor` says why."}
  - alert: NodeAuthorizerRevocationsLost
    expr: max(node_authorizer_revocations_without_record) > 0
    for: 5m
    labels: {severity: critical}
    annotations: {summary: "Revoked nodes have lost their records, so the ledger may have been deleted. `node-authorizer doctor` names them."}
  - alert: NodeAuthorizerWebhookNotAsked
    # Silent in a cluster that has not used the webhook for a week.
    expr: |
      increase(node_authorizer_webhook_calls_total[15m]) == 0
      and on() sum(max_over_time(node_authorizer_webhook_calls_total[7d])) > 0
    for: 10m
    labels: {severity: warning}
    annotations: {summary: "This replica gets no webhook calls. Unless no kubelet uses its API server, revoked nodes get in there."}
  - alert: NodeAuthorizerSettingsRejected
    # A node reports again at each run of its timer, which can be 90 minutes apart.
    expr: sum(increase(node_authorizer_settings_rejected_total[2h])) > 0
    labels: {severity: warning}
    annotations: {summary: "Kubelets have died on kubelet.config and gone back to earlier settings. The server's log names them."}
  - alert: NodeAuthorizerKubeletsFailing
    # A machine reports again every two minutes, so one slow start does not fire this.
    expr: sum(increase(node_authorizer_kubelet_failures_total[5m])) > 0
    for: 10m
    labels: {severity: warning}
    annotations: {summary: "Machines have joined, but their kubelets do not run. `node-authorizer why` has each one's cause."}
  - alert: NodeAuthorizerLogLinesLost
    expr: increase(node_authorizer_log_lines_lost_total[15m]) > 0
    labels: {severity: warning}
    annotations: {summary: "A replica cannot write its log, so audit lines are being lost."}
  - alert: NodeAuthorizerRenewalOverdue
    expr: max(node_authorizer_nodes_renewal_overdue) > 0
    for: 15m
    labels: {severity: critical}
    annotations: {summary: "Running nodes have not renewed certificates that expire soon. `node-authorizer doctor` names them."}
  - alert: NodeAuthorizerNodesWithoutRenewal
    expr: max(node_authorizer_nodes_without_renewal) > 0
    for: 25m
    labels: {severity: warning}
    annotations: {summary: "Nothing will approve some Nodes' renewals. `node-authorizer doctor` names them."}
  - alert: NodeAuthorizerClockSkew
    # The second half compares with Prometheus's own clock, so it also covers a lone or standalone server.
    expr: |
      abs(node_authorizer_clock_skew_seconds) > 30
      or abs(node_authorizer_time_seconds - timestamp(node_authorizer_time_seconds)) > 30
    for: 5m
    labels: {severity: warning}
    annotations: {summary: "A replica's clock differs from the others. At three minutes, it may stop serving joins."}
