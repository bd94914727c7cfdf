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
    # A series begins at its first denial, which `increase` alone would miss.
    expr: |
      sum by (reason) (
        increase(node_authorizer_decisions_total{outcome="deny", reason!~"malformed-request|too-large"}[15m]) > 0
        or (node_authorizer_decisions_total{outcome="deny", reason!~"malformed-request|too-large"} unless node_authorizer_decisions_total offset 15m)
      )
    labels: {severity: warning}
    annotations: {summary: "A machine was denied with {{ $labels.reason }}. `node-authorizer why` says more."}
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
