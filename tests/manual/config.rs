//! The reference has every key of the config, and the manual's examples of config are valid.

use super::*;

fn keys(schema: &Value) -> Vec<String> {
    let own = schema.get("properties").and_then(Value::as_object).into_iter().flat_map(|all| all.keys().cloned());
    let children: Vec<&Value> = match schema {
        Value::Object(fields) => fields.values().collect(),
        Value::Array(items) => items.iter().collect(),
        _ => Vec::new(),
    };
    own.chain(children.into_iter().flat_map(keys)).collect()
}

#[test]
fn every_key_of_the_schema_is_in_the_manual() {
    let schema: Value = serde_json::from_str(&World::standalone().admin("config schema").ok()).unwrap();
    let describing = ["docs/reference", "docs/tasks"].iter().flat_map(|folder| files(folder.as_ref()));
    let text: String = describing.map(read).collect();
    let is_there =
        |key: &String| ["`KEY`", "`KEY.", ".KEY`", "KEY:"].iter().any(|form| text.contains(&form.replace("KEY", key)));
    let (found, missing): (Vec<_>, Vec<_>) = keys(&schema).into_iter().partition(is_there);
    assert!(missing.is_empty() && found.len() > 80, "{missing:?}");
}

#[test]
fn each_example_is_valid_in_a_whole_config() {
    let world = World::standalone();
    let base: Value = serde_saphyr::from_str(&read(repository().join("docs/examples/config.yaml"))).unwrap();
    let mut checked = 0;
    for page in pages() {
        let text = read(&page);
        let starts = ["authorizers:", "rules:", "signer:", "kubelet:", "clusterApi:"];
        for block in blocks(&text, "yaml").into_iter().filter(|it| starts.iter().any(|start| it.starts_with(start))) {
            let example: Value = serde_saphyr::from_str(block).unwrap();
            let mut config = with(&base, example.clone());
            if let Some(signer) = example.get("signer") {
                config["signer"] = signer.clone();
                config["tls"] = json!({"certFile": "tls.crt", "keyFile": "tls.key"});
            }
            write(world.path("example.yaml"), config.to_string());
            let run = world.admin("config check example.yaml");
            assert_eq!(run.code, Some(0), "{}:\n{block}{}{}", page.display(), run.stdout, run.stderr);
            checked += 1;
        }
    }
    assert!(checked > 10);
}
