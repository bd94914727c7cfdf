//! The checks of the records, and of the Nodes that have none.

use anyhow::Result;
use jiff::SignedDuration;

use super::cluster::Checks;
use super::findings::Findings;
use crate::cli::output;
use crate::controller::renewals;
use crate::judge::is_waiting;
use crate::judge::lifecycle::Settings;
use crate::kube::call;
use crate::ledger::{Ledger, NameState, Owner};

pub async fn check(
    checks: &Checks<'_>,
    ledger: &Ledger,
    lifecycle: Settings,
    needs_approvals: bool,
    findings: &mut Findings,
) {
    findings.require(
        "every record can be read",
        Ok(some_of(&ledger.unreadable(), "cannot be read, so those nodes cannot join or renew")),
        "`node-authorizer nodes show NAME` names the field. Correct it with `kubectl edit nodejoin NAME`.",
    );
    findings.require("the cloud lists every machine",
        held(ledger, lifecycle),
        "Check the server's cloud credentials. If the machines are gone, run `node-authorizer nodes confirm-gone --all`.",
    );
    if needs_approvals {
        let fix = "kubectl apply -f charts/node-authorizer/crds/";
        findings.require("the approval list can be stored", approval_definition(checks).await, fix);
        let problem = ledger.approvals().await.map_err(Into::into).map(|list| {
            let waiting = list.pending().keys().filter(|it| is_waiting(ledger, it));
            some_of(&waiting.map(ToString::to_string).collect::<Vec<_>>(), "wait for approval")
        });
        findings.advise("no machine is waiting", problem, "See `node-authorizer nodes pending`.");
    }
    let survey = match renewals::survey(&checks.client, ledger).await {
        Ok(survey) => survey,
        Err(error) => return findings.require("every Node can renew", Err(error), ""),
    };
    let count = survey.unrecorded.len();
    findings.advise(
        "every Node is on record",
        Ok(output::some_of(&survey.unrecorded).map(|names| format!("Nodes that have no record ({count}): {names}"))),
        "Add a rule with `adopt: true`, or run `node-authorizer nodes adopt --all`. See docs/start/existing.md.",
    );
    findings.require(
        "every Node can renew",
        Ok(some_of(&survey.unrenewed, "have no record and no binding, so nothing will approve their renewals")),
        "Adopt them, or bind system:nodes to selfnodeclient, as docs/tasks/install.md shows.",
    );
    findings.require(
        "no renewal is overdue",
        Ok(some_of(&survey.overdue, "are running on certificates that they should have renewed by now")),
        "`kubectl describe csr` shows why their requests are not approved. `node-join --force` on a node renews it.",
    );
}

/// Reading the object cannot show this, since a missing definition looks like a missing object.
async fn approval_definition(checks: &Checks<'_>) -> Result<Option<String>> {
    let served = call("list our resources", checks.client.list_api_group_resources("nodeauthorizer.dev/v1")).await?;
    let is_served = served.resources.iter().any(|resource| resource.kind == "ApprovalList");
    Ok((!is_served).then(|| "the cluster has no definition of ApprovalList".to_owned()))
}

/// Finds the machines that have been absent for so long that the brake must be keeping them from counting as gone.
fn held(ledger: &Ledger, lifecycle: Settings) -> Result<Option<String>> {
    let usual = lifecycle.absence_grace.0.saturating_add(lifecycle.check_interval.0.saturating_mul(3));
    let since = ledger.now().checked_sub(SignedDuration::try_from(usual)?)?;
    let is_overdue = |state: &NameState| state.live_owner().and_then(Owner::absent_since).is_some_and(|at| at < since);
    let names: Vec<String> = ledger.select(is_overdue)?.iter().map(|record| record.name().to_owned()).collect();
    Ok(some_of(&names, "are absent from the cloud, and are held back from being cut off"))
}

fn some_of(names: &[String], problem: &str) -> Option<String> {
    output::some_of(names).map(|names| format!("{names} {problem}"))
}
