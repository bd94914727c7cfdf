//! `docs/openapi.yaml`, against the server's real replies. moto's Python has the validators.

mod moto {
    mod cluster {
        use std::collections::BTreeSet;

        use crate::support::pki::{ANY_CSR, Pair};
        use crate::support::process::command;
        use crate::support::world::named;
        use crate::support::*;

        #[test]
        #[ignore = "needs moto and a control plane: use tests/run"]
        fn every_route_is_there_and_answers_as_it_says() {
            let document: Value = serde_saphyr::from_str(include_str!("../../docs/openapi.yaml")).unwrap();
            let mut world = World::in_shared_cluster();
            world.configure(json!({"kops": {"authorizer": "alwaysallow"}, "kubelet": {"taints": {"key": "a", "effect": "NoSchedule"}}}));
            let server = world.start();
            let instance = world.launch(|_| {});
            let run = |program: &str, line: &str| command(program).current_dir(world.path("")).words(line).run().ok();
            write(world.path("openapi.json"), document.to_string());
            run("openapi-spec-validator", "openapi.json");
            let validate = |schema: &Value, value: &Value| {
                write(
                    world.path("schema.json"),
                    with(schema, json!({"components": document["components"]})).to_string(),
                );
                write(world.path("value.json"), value.to_string());
                run("jsonschema", "--instance value.json schema.json");
            };

            write(world.path("node.pem"), server.pair_for(&instance));
            let node = Pair { cert: world.path("node.pem"), key: world.path("node.pem") };
            let curl = format!("/v1/kubeconfig/alwaysallow?nodeName={}", unique("node"));
            let token = with(&named(&unique("node")), json!({"credential": "token", "servingCsr": ANY_CSR.pem}));
            let download = format!("/v1/node-join/{}", std::env::consts::ARCH);
            let calls = [
                ("/v1/join", "", Some(instance.request()), 200),
                ("/v1/join", "", Some(token), 200),
                ("/v1/join", "", Some(with(&instance.request(), json!({"joinSecret": OTHER_SECRET}))), 403),
                ("/v1/join", "", Some(named(&instance.dns_name)), 409),
                ("/v1/kubeconfig/{authorizer}", &curl, Some(json!("")), 200),
                ("/v1/node-join/{arch}", &download, None, 200),
                ("/v1/node-join/{arch}", "/v1/node-join/s390x", None, 404),
                ("/v1/bind", "", Some(json!({"joinSecret": SECRET})), 200),
                ("/v1/cas", "", Some(json!({"trusts": ["0123456789ab"]})), 200),
                (
                    "/v1/kubelet-failure",
                    "",
                    Some(json!({"nodeName": instance.dns_name, "joinSecret": SECRET, "cause": "a"})),
                    200,
                ),
                ("/v1/webhook/authorize", "", Some(json!({"spec": {"user": "a"}})), 200),
                ("/authorize/{hostname}", &format!("/authorize/{}", unique("node")), Some(json!({})), 200),
            ];
            let gets = ["/v1/kubelet", "/v1/info", "/healthz", "/readyz", "/health", "/metrics"]
                .map(|path| (path, "", None, 200));
            let mut tried = BTreeSet::new();
            for (path, filled_in, body, status) in calls.into_iter().chain(gets) {
                let operation = &document["paths"][path][if body.is_some() { "post" } else { "get" }];
                let mut call = server.call(if filled_in.is_empty() { path } else { filled_in }).identity(&node);
                if let Some(body) = &body {
                    operation
                        .pointer("/requestBody/content/application~1json/schema")
                        .inspect(|schema| validate(schema, body));
                    call = call.json(body);
                }
                let reply = call.header(&format!("Join-Secret: {SECRET}")).from(&instance.address).send();
                assert_eq!(reply.status, status, "{reply:?}");
                let described = operation["responses"]
                    .get(status.to_string())
                    .unwrap_or(&document["components"]["responses"]["Problem"]);
                let kind = reply.header("content-type").unwrap().split(';').next().unwrap();
                let schema = described["content"][kind].get("schema").unwrap_or_else(|| panic!("{path}: {kind}"));
                if kind.ends_with("json") {
                    validate(schema, &reply.value());
                    // The schemas allow more fields, as later versions add some, but today's must all be there.
                    let fields = &document.pointer(&text(&schema["$ref"])[1..]).unwrap()["properties"];
                    assert!(
                        reply.value().as_object().unwrap().keys().all(|key| fields.get(key).is_some()),
                        "{reply:?}"
                    );
                }
                for (header, _) in
                    described["headers"].as_object().into_iter().flatten().filter(|(_, it)| it["required"] == true)
                {
                    assert!(reply.header(header).is_some(), "{header}: {reply:?}");
                }
                tried.insert(path);
            }
            assert_eq!(tried, document["paths"].as_object().unwrap().keys().map(String::as_str).collect());
            let source = process::command("sh")
                .args(["-c", "cat src/server/routes.rs src/protocols/*/*.rs"])
                .current_dir(env!("CARGO_MANIFEST_DIR"))
                .run()
                .ok();
            // One call of `route` serves every protocol's path, and `/metrics` is served on two ports. The port for
            // nodeup is kops's API and not ours, and has two calls and a path.
            assert_eq!(source.matches(".route(").count() + source.matches("fn path(").count(), tried.len() + 2 + 3);
        }
    }
}
