//! `config test`: runs a file of cases against the rules.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::cli::output::Output;
use crate::cli::simulation::{self, Description, Request};
use crate::config::{self, Config};
use crate::machine::Voucher;
use crate::policy::{Labels, Taints};
use crate::settings::List;
use crate::system::files;
use crate::text::duration;
use crate::text::suggest;

const FIELDS: [&str; 8] =
    ["outcome", "reason", "rule", "nodeName", "credential", "lifetime", "servingNames", "kubelet"];
const KUBELET_FIELDS: [&str; 3] = ["config", "labels", "taints"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Case {
    name: String,
    authorizer: String,
    machine: Map<String, Value>,
    #[serde(default)]
    request: Request,
    provisioner: Option<Voucher>,
    /// Fields of `explain`'s result.
    expect: Map<String, Value>,
}

pub fn run(config: &Config, path: &Path, output: Output) -> Result<()> {
    let cases: Vec<Case> = config::from_yaml(&files::read_text(path)?).with_context(|| path.display().to_string())?;
    ensure!(!cases.is_empty(), "{} has no case", path.display());
    let policy = config.policy(&config.own_names())?;
    let catalog = config.authorizers.enabled().catalog();
    let mut lines = Vec::new();
    let mut items = Vec::new();
    let mut failed = 0;
    for Case { name, authorizer, machine, request, provisioner, expect } in cases {
        ensure!(!expect.is_empty(), "the case {name:?} expects nothing");
        let described = Description { authorizer, machine, request, provisioner };
        let machine = described.simulate(&catalog).with_context(|| format!("the case {name:?}"))?;
        let request = request.by(&machine, &policy);
        let result = simulation::result(&policy, machine, request);
        let passed = meets(&result, &expect).with_context(|| format!("the case {name:?}: expect"))?;
        failed += usize::from(!passed);
        lines.push(if passed {
            format!("ok    {name}")
        } else {
            format!("FAIL  {name}\n      expected {}\n      got      {result}", json!(expect))
        });
        items.push(json!({ "name": name, "passed": passed, "expected": expect, "result": result }));
    }
    output.print(lines.join("\n"), &items.into());
    ensure!(failed == 0, "{failed} of the cases failed");
    Ok(())
}

/// Whether the result is as expected. It is an error if no result could be.
fn meets(result: &Value, expect: &Map<String, Value>) -> Result<bool> {
    check_fields(expect, &FIELDS)?;
    let mut passed = true;
    for (field, expected) in expect {
        let seen = result.get(field);
        passed &= match field.as_str() {
            "kubelet" => {
                let expected = normalize_kubelet(expected).context("kubelet")?;
                seen.map(normalize_kubelet).transpose()?.is_some_and(|seen| contains(&seen, &expected))
            }
            _ => seen.is_some_and(|seen| normalize(field, seen) == normalize(field, expected)),
        };
    }
    Ok(passed)
}

fn check_fields(given: &Map<String, Value>, known: &[&str]) -> Result<()> {
    if let Some(unknown) = given.keys().find(|field| !known.contains(&field.as_str())) {
        bail!("there is no field {unknown:?}{}", suggest(unknown, known));
    }
    Ok(())
}

/// Whether `seen` has every key that `expected` names, at any depth. Null expects a key to be absent. An empty map
/// expects an empty one, since it would otherwise check nothing.
fn contains(seen: &Value, expected: &Value) -> bool {
    match expected {
        Value::Object(fields) if !fields.is_empty() => {
            fields.iter().all(|(key, expected)| contains(seen.get(key).unwrap_or(&Value::Null), expected))
        }
        // As in the config, one text stands for a list of one.
        Value::String(_) if seen.is_array() => *seen == json!([expected]),
        _ => seen == expected,
    }
}

/// Makes two spellings of one value compare equal, such as `1h` and `60m`.
fn normalize(field: &str, value: &Value) -> Value {
    match field {
        "lifetime" => value.as_str().and_then(|text| duration::parse(text).ok()).map(|span| json!(span.as_secs())),
        "servingNames" => List::<String>::deserialize(value).ok().map(|names| json!(BTreeSet::from_iter(names.0))),
        _ => None,
    }
    .unwrap_or_else(|| value.clone())
}

/// The same for labels and taints, which a case may write in any way that the config can.
fn normalize_kubelet(kubelet: &Value) -> Result<Value> {
    let mut fields = kubelet.as_object().cloned().filter(|fields| !fields.is_empty());
    let fields = fields.as_mut().context("it must have config, labels or taints")?;
    check_fields(fields, &KUBELET_FIELDS)?;
    if let Some(labels) = fields.get_mut("labels") {
        *labels = match labels.take() {
            Value::Object(entries) => {
                let as_text = |value: Value| {
                    if value.is_number() || value.is_boolean() { json!(value.to_string()) } else { value }
                };
                json!(entries.into_iter().map(|(key, value)| (key, as_text(value))).collect::<BTreeMap<_, _>>())
            }
            other => json!(Labels::deserialize(other).context("labels")?.0),
        };
    }
    if let Some(taints) = fields.get_mut("taints") {
        let all = List::<Taints>::deserialize(taints.take()).context("taints")?.0.into_iter().flat_map(|it| it.0);
        *taints = json!(all.map(|it| format!("{}={}:{}", it.key, it.value, it.effect)).collect::<BTreeSet<_>>());
    }
    Ok(json!(fields))
}
