//! The ValidatingAdmissionPolicy that lists the revoked names. The API server applies it with no call to us.
//!
//! The names are in its expressions. A parameter object would make every write costlier, and would either fail open
//! just after an API server's start, or refuse every node once it was missing.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
pub use k8s_openapi::api::admissionregistration::v1::ValidatingAdmissionPolicy as AdmissionPolicy;
use kube::{Api, Client};
use serde_json::{Value, json};

use super::objects;
use super::revoked_names::{Edit, RevokedNames};
use crate::kube::call;
use crate::ledger::REVOKED;

/// The name of the policy, and of the binding that the chart owns.
pub const NAME: &str = "node-authorizer-revoked";

/// A dry run of a NodeJoin with this annotation is judged like a pod for the node that it names. So a caller who may
/// create no pod can find out whether the policy is in force.
pub const PROBE_ANNOTATION: &str = "nodeauthorizer.dev/probe-node";

/// No node can have this name. It always counts as revoked, for a probe when nothing else is.
pub const NO_NODE: &str = "no_node";

/// The variables with this prefix hold the names. This is a stored format: each is a JSON object of names and times,
/// which is a CEL map too.
const LIST_PREFIX: &str = "revoked";

/// CEL limits an expression to 100,000 characters, and etcd an object to 1.5 MiB.
const LONGEST_PART: usize = 60_000;
const LONGEST_LIST: usize = 1_000_000;

/// The node that calls, or whose pod's token does.
const CALLER: &str = "request.userInfo.username.startsWith('system:node:') ? request.userInfo.username.substring(12) : \
    request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]";

/// The names that the cluster's policy lists now.
pub async fn read(client: &Client) -> Result<RevokedNames> {
    let policy = call("read the admission policy", Api::<AdmissionPolicy>::all(client.clone()).get_opt(NAME)).await?;
    Ok(policy.as_ref().map(names_in).unwrap_or_default())
}

/// Makes the edits, and mends anything else that is wrong with the policy. If some names do not fit, it makes the other
/// edits and fails.
pub async fn update(client: &Client, edits: &BTreeMap<String, Edit>) -> Result<()> {
    let empty = json!({ "metadata": { "name": NAME }, "spec": spec(&RevokedNames::new()) });
    let change = |policy: &AdmissionPolicy| {
        let spec = serde_json::from_value(spec(&edited(names_in(policy), edits)))?;
        Ok(AdmissionPolicy { spec, ..policy.clone() })
    };
    let policy =
        objects::update("update the admission policy", client, &serde_json::from_value(empty)?, change).await?;
    let names = names_in(&policy);
    let left_out =
        edits.iter().filter(|(name, edit)| matches!(edit, Edit::Add(_)) && !names.contains_key(*name)).count();
    ensure!(
        left_out == 0,
        "the admission policy is full, so {left_out} revoked names are not in it; release the names of machines whose \
         certificates have expired"
    );
    Ok(())
}

pub fn names_in(policy: &AdmissionPolicy) -> RevokedNames {
    let spec = json!(policy.spec);
    let variables = spec.get("variables").and_then(Value::as_array).into_iter().flatten();
    let part = |variable: &Value| {
        variable.get("name")?.as_str()?.strip_prefix(LIST_PREFIX)?;
        serde_json::from_str::<RevokedNames>(variable.get("expression")?.as_str()?).ok()
    };
    variables.filter_map(part).flatten().collect()
}

/// The length of a name's entry: the name, a time of 20 characters, and punctuation.
fn length_of(name: &str) -> usize {
    name.len() + 26
}

fn edited(mut names: RevokedNames, edits: &BTreeMap<String, Edit>) -> RevokedNames {
    names.retain(|name, listed| !matches!(edits.get(name), Some(Edit::Remove(until)) if *listed <= *until));
    let mut length: usize = names.keys().map(|name| length_of(name)).sum();
    for (name, edit) in edits {
        match (*edit, names.get_mut(name)) {
            (Edit::Add(at), Some(listed)) => *listed = at.max(*listed),
            (Edit::Add(at), None) if length + length_of(name) <= LONGEST_LIST => {
                length += length_of(name);
                names.insert(name.clone(), at);
            }
            _ => {}
        }
    }
    names
}

/// It spells out the API server's defaults, so that a stored policy can be compared with it.
fn spec(names: &RevokedNames) -> Value {
    let mut parts: BTreeMap<usize, BTreeMap<_, _>> = BTreeMap::new();
    let mut length = 0;
    for (name, at) in names {
        length += length_of(name);
        parts.entry(length / LONGEST_PART).or_default().insert(name, at);
    }
    let target = format!(
        "request.operation != 'CREATE' ? '' : \
         request.kind.group == '' && request.kind.kind == 'Pod' ? dyn(object).spec.?nodeName.orValue('') : \
         request.kind.group == '' && request.kind.kind == 'Binding' ? dyn(object).target.name : \
         request.kind.kind == 'NodeJoin' && request.dryRun ? dyn(object).metadata.?annotations[?'{PROBE_ANNOTATION}'].orValue('') : ''"
    );
    let variable = |name: &str, expression: &str| json!({ "name": name, "expression": expression });
    let lists =
        parts.iter().map(|(number, part)| variable(&format!("{LIST_PREFIX}{number}"), &json!(part).to_string()));
    let variables: Vec<Value> =
        [variable("caller", CALLER), variable("target", &target)].into_iter().chain(lists).collect();
    let validation = |node: &str, message: &str| {
        let tests: String =
            parts.keys().map(|number| format!(" || {node} in variables.{LIST_PREFIX}{number}")).collect();
        let expression = format!("{node} == '' || !({node} == '{NO_NODE}'{tests})");
        json!({ "expression": expression, "message": format!("node-authorizer: {message}"), "reason": "Forbidden" })
    };
    // While nothing is revoked, only a probe passes through the policy. `*` alone would miss subresources.
    let (group, resource) = if names.is_empty() { ("nodeauthorizer.dev", "nodejoins") } else { ("*", "*/*") };
    // The API server converts a request's objects once for a condition, and three times for the rest of a policy. A
    // condition cannot use variables, so it repeats the names, which it can do while they fit one expression.
    let conditions = (!names.is_empty() && length < LONGEST_PART).then(|| {
        let list = json!(names.keys().map(String::as_str).chain([NO_NODE]).collect::<Vec<_>>());
        // With `exists`, the list appears only once, and a match on either side counts even if the other side fails.
        [variable("listed", &format!("[true, false].exists(isCaller, (isCaller ? ({CALLER}) : ({target})) in {list})"))]
    });
    json!({
        // A fault in the policy must not stop healthy nodes.
        "failurePolicy": "Ignore",
        "matchConstraints": {
            "matchPolicy": "Exact", "namespaceSelector": {}, "objectSelector": {},
            "resourceRules": [
                { "apiGroups": [group], "apiVersions": ["*"], "operations": ["*"], "resources": [resource], "scope": "*" },
            ],
        },
        "matchConditions": conditions,
        "variables": variables,
        "validations": [
            validation("variables.caller", REVOKED),
            validation("variables.target", "no pod may be put on a node that is revoked"),
        ],
    })
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn an_edit_that_lags_does_not_undo_a_later_revocation() {
        let listed = || RevokedNames::from([("a".to_owned(), at(5))]);
        for (edit, expected) in [
            (Edit::Add(at(4)), Some(5)),
            (Edit::Add(at(6)), Some(6)),
            (Edit::Remove(at(4)), Some(5)),
            (Edit::Remove(at(5)), None),
        ] {
            assert_eq!(edited(listed(), &[("a".to_owned(), edit)].into()).get("a").copied(), expected.map(at));
        }
    }

    #[test]
    fn a_full_list_fits_the_limits_reads_back_whole_and_still_takes_a_release() {
        let name = |number: usize| format!("{number:05}.{}", "a".repeat(247));
        let full = edited(RevokedNames::new(), &(0..4000).map(|number| (name(number), Edit::Add(at(1)))).collect());
        assert_eq!(full.len(), 3584);
        let stored = json!({"spec": spec(&full)});
        assert!(stored.to_string().len() < 1_200_000);
        assert!(stored["spec"]["variables"].as_array().unwrap().iter().all(|it| it.to_string().len() < 100_000));
        assert_eq!(names_in(&serde_json::from_value(stored).unwrap()), full);

        let after = edited(full, &[(name(9), Edit::Remove(at(1))), (name(3999), Edit::Add(at(1)))].into());
        assert!(!after.contains_key(&name(9)) && after.contains_key(&name(3999)));
    }
}
