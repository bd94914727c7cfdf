//! `azure`, against a double and against recorded replies.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::support::azure::{Azure, GROUP, SUBSCRIPTION, Vm, time};
use crate::support::pki::{CA, Pair, spec};
use crate::support::*;

fn scene() -> (World, Azure) {
    let mut world = World::standalone();
    let azure = Azure::serve(&mut world);
    (world, azure)
}

fn add_set(azure: &Azure, name: &str, priority: &str) {
    let properties = json!({"virtualMachineProfile": {"priority": priority}});
    azure.put(&format!("{GROUP}/Microsoft.Compute/virtualMachineScaleSets/{name}"), json!({"properties": properties}));
}

#[test]
fn each_kind_of_vm_gets_the_cloud_controllers_name_and_provider_id() {
    let (mut world, azure) = scene();
    world.rule(
        0,
        json!({"kubelet": {"labelsFrom": {"a": "machine.lifecycle + '.' + machine.scaleSet + '.' + machine.vmSize"}}}),
    );
    add_set(&azure, "Pool", "Spot");
    let named = |name: &str| json!({"properties": {"osProfile": {"computerName": name}}});
    let in_flexible_set =
        with(&named("FlexA1B2C3"), json!({"properties": {"virtualMachineScaleSet": {"id": "/x/Flex"}}}));
    let all = [
        ("virtualMachines/Web-1", json!({"properties": {"priority": "Spot"}}), "web-1", "spot."),
        ("virtualMachines/Flex_0a1b2c3d", in_flexible_set, "flexa1b2c3", "on-demand.flex"),
        ("virtualMachineScaleSets/Pool/virtualMachines/10", named("Pool00000A"), "pool00000a", "spot.pool"),
    ];
    let vms = all.each_ref().map(|(path, changes, ..)| azure.create(path, changes.clone()));
    let server = world.start();
    for ((path, _, name, label), vm) in all.iter().zip(vms) {
        // The caller's spelling of its resource ID changes nothing.
        let reply = azure.join(&server, &Vm { id: vm.id.to_uppercase(), ..vm }).send().ok();
        assert_eq!(reply["nodeName"], *name);
        let group = format!("azure:///subscriptions/{SUBSCRIPTION}/resourceGroups/prod-nodes/providers");
        assert_eq!(reply["providerId"], format!("{group}/Microsoft.Compute/{path}"));
        assert_eq!(reply["kubelet"]["labels"]["a"], format!("{label}.Standard_D4s_v5"));
        assert_has!(world.admin(&format!("explain {name} --config admin.yaml")).ok(), "outcome: allow");
    }
}

#[test]
fn node_join_joins_and_notices_a_cloned_disk() {
    let (mut world, azure) = scene();
    let server = world.rule(0, json!({"sourceAddress": "127.0.0.1"})).start();
    for (name, vm) in ["a", "b"].map(|name| (name, azure.create(&format!("virtualMachines/{name}"), json!({})))) {
        let metadata = azure.metadata(&vm);
        let run = server.node_join("disk", "--authorizer azure").env("AZURE_METADATA_HOST", &metadata.url).run();
        assert_has!(run.exits(0), format!("joined as {name}"));
    }
}

#[test]
fn refuses_a_document_with_any_one_fault_before_arm_is_asked() {
    let (world, azure) = scene();
    let server = world.start();
    let vm = azure.create("virtualMachines/a", json!({}));
    let valid = vm.request(&azure.signer, json!({}));
    let at = |id: String| Vm { id, ..vm.clone() }.request(&azure.signer, json!({}));
    let signed_for = |name: &str| vm.request(&azure.new_signer(&azure.root, name), json!({}));
    let proof: Value = serde_json::from_str(text(&valid["proof"])).unwrap();
    let forged = hex::encode(BASE64_STANDARD.decode(text(&proof["document"])).unwrap())
        .replace(&hex::encode("-4000-"), &hex::encode("-4001-"));
    let forged = with(&proof, json!({"document": BASE64_STANDARD.encode(hex::decode(forged).unwrap())}));
    for (request, cause) in [
        (with(&valid, json!({"joinSecret": OTHER_SECRET})), "its nonce is for another request"),
        (with(&valid, json!({"proof": forged.to_string()})), "its signature does not hold"),
        (with(&valid, json!({"proof": proof["document"]})), "must be JSON"),
        (signed_for("evilmetadata.azure.com"), "is not for metadata.azure.com"),
        (signed_for("metadata.azure.com.evil.example"), "is not for metadata.azure.com"),
        (vm.request(&azure.signer, json!({"subscriptionId": SUBSCRIPTION.replace('8', "9")})), "another subscription"),
        (at(format!("{}/../../../x", vm.id)), "is not a VM's"),
        (at(format!("{}?api-version=1", vm.id)), "is not a VM's"),
    ] {
        assert_has!(server.refuses(server.join(&request).from(&vm.address), "403 invalid-proof")["detail"], cause);
    }
    for times in [json!({"createdOn": time(minutes_ago(-6))}), json!({"expiresOn": time(minutes_ago(6))})] {
        server.refuses(server.join(&vm.request(&azure.signer, json!({"timeStamp": times}))), "503 clock-skew");
    }
    server.refuses(server.join(&at(vm.id.replace("Prod-Nodes", "other"))), "403 no-rule-matched");
    assert_eq!(azure.state().arm_calls, [] as [&str; 0]);
    write(world.path("proof"), text(&valid["proof"]));
    assert_has!(world.admin("explain --authorizer azure --proof proof --config admin.yaml").ok(), "outcome: allow");
}

#[test]
fn a_new_intermediate_is_fetched_once_and_a_foreign_root_admits_no_one() {
    let (world, azure) = scene();
    let server = world.start();
    let vm = azure.create("virtualMachines/a", json!({}));
    let join = |signer: &Pair| server.join(&vm.request(signer, json!({}))).from(&vm.address);
    let next = azure.new_signer(&azure.root, "metadata.azure.com");
    for signer in [&azure.signer, &next, &azure.signer, &next] {
        join(signer).send().ok();
    }
    assert_eq!(azure.state().fetches, 2);
    let foreign = azure.new_signer(&Pair::root(&world.path(""), spec("/CN=Root", CA)), "metadata.azure.com");
    for _ in 0..2 {
        assert_has!(server.refuses(join(&foreign), "503 cloud-unavailable")["cause"], "the certificate was issued by");
    }
    azure.state().published.clear();
    join(&next).send().ok();
}

#[test]
fn arm_must_bear_out_the_vm_its_address_and_its_age() {
    let (world, azure) = scene();
    let [vm, stranger] = ["a", "b"].map(|name| azure.create(&format!("virtualMachines/{name}"), json!({})));
    let changed = |name: &str, properties: Value| {
        azure.create(&format!("virtualMachines/{name}"), json!({"properties": properties}))
    };
    let no_interface = json!({"networkProfile": {"networkInterfaces": [{"id": format!("{GROUP}/Microsoft.Network/networkInterfaces/x")}]}});
    let in_set = |set: &str| Vm {
        id: format!("{GROUP}/Microsoft.Compute/virtualMachineScaleSets/{set}/virtualMachines/0"),
        ..vm.clone()
    };
    azure.create("virtualMachines/unreadable", json!({"tags": {"a": 1}}));
    let cases = [
        (Vm { vm_id: stranger.vm_id, ..vm.clone() }, "503 machine-not-ready"),
        (Vm { address: stranger.address, ..vm.clone() }, "403 wrong-source-address"),
        (Vm { address: "127.78.0.1".into(), ..vm.clone() }, "403 wrong-source-address"),
        (in_set("made-up"), "503 machine-not-ready"),
        (changed("c", json!({"provisioningState": "Deleting"})), "403 machine-gone"),
        (changed("d", json!({"timeCreated": minutes_ago(61)})), "403 join-window-closed"),
        (changed("e", json!({"timeCreated": null})), "503 machine-not-ready"),
        (changed("f", no_interface), "503 machine-not-ready"),
    ];
    let server = world.start();
    for (vm, expected) in cases {
        server.refuses(azure.join(&server, &vm), expected);
    }
    assert!(!azure.state().arm_calls.concat().contains("made-up"));
}

#[test]
fn a_fault_in_arm_is_a_retry_and_its_retry_after_is_obeyed() {
    let (world, azure) = scene();
    let vm = azure.create("virtualMachines/a", json!({}));
    let server = world.start();
    for (status, reply, cause) in [
        (403, json!({"error": {"code": "AuthorizationFailed"}}), "AuthorizationFailed"),
        (404, json!({"error": {"code": "SubscriptionNotFound"}}), "SubscriptionNotFound"),
        (200, json!({"value": [], "nextLink": "http://127.0.0.1:9/next"}), "leads to another host"),
        (200, json!("nonsense"), "not what ARM documents"),
        (429, json!({}), "429"),
    ] {
        azure.state().overrides.insert("/virtualmachines".into(), (status, reply));
        assert_has!(server.refuses(azure.join(&server, &vm), "503 cloud-unavailable")["cause"], cause);
    }
    assert_has!(world.admin("doctor --config admin.yaml").stdout, "error    ARM in the group prod-nodes");
    let calls = azure.state().arm_calls.len();
    assert!(azure.join(&server, &vm).send().header("retry-after").unwrap().parse::<u32>().unwrap() > 2);
    assert_eq!(azure.state().arm_calls.len(), calls);
    azure.state().overrides.clear();
    assert_has!(world.admin("doctor --config admin.yaml").stdout, "ok       ARM in the group prod-nodes");
}

#[test]
fn a_vm_that_is_made_again_takes_over_its_name_and_one_that_a_list_misses_keeps_it() {
    let (mut world, azure) = scene();
    let first = azure.create("virtualMachines/a", json!({}));
    let pair = text(&azure.join(&world.start(), &first).send().ok()["clientCertificate"]).to_owned();
    azure.state().overrides.insert("/virtualmachines".into(), (200, json!({"value": []})));
    let server = world.configure(json!({"lifecycle": {"checkInterval": "200ms", "absenceGrace": "1ms"}})).start();
    until("two direct reads", || azure.state().arm_calls.iter().filter(|path| path.ends_with("/a")).count() >= 2);
    assert!(!server.world.nodes("export").ok().contains("absentSince"));

    azure.state().overrides.clear();
    let second = azure.create("virtualMachines/a", json!({}));
    until("the successor", || azure.join(&server, &second).send().status == 200);
    assert!(server.denies("a", &pair));
}

#[test]
fn a_thousand_joins_share_a_few_lists() {
    let (world, azure) = scene();
    add_set(&azure, "pool", "Regular");
    let create =
        |number: u32| azure.create(&format!("virtualMachineScaleSets/pool/virtualMachines/{number}"), json!({}));
    let vms: Vec<Vm> = (0..1000).map(create).collect();
    let server = world.start();
    at_once(vms.chunks(125), |vms| {
        for vm in vms {
            until("a join", || azure.join(&server, vm).send().status == 200);
        }
    });
    // One reading of the three lists is seven calls. Two calls for each join would be 2,000.
    let calls = azure.state().arm_calls.len();
    assert!(calls <= 200, "{calls} calls");
    println!("1,000 joins made {calls} calls to ARM");
}

mod cluster {
    use super::*;

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn a_node_is_adopted_by_its_provider_id_and_renews_while_its_tags_fit() {
        let mut world = World::in_own_cluster("127.0.0.1");
        let azure = Azure::serve(&mut world);
        world.rule(0, json!({"match": {"tags": {"pool": "web"}}}));
        let [running, new] =
            ["a", "b"].map(|name| azure.create(&format!("virtualMachines/{name}"), json!({"tags": {"pool": "web"}})));
        world.cluster().register("a", &format!("azure://{}", running.id));
        assert_has!(world.nodes("adopt a").ok(), running.vm_id);
        let server = world.start();
        let pair = format!("{}{}", text(&azure.join(&server, &new).send().ok()["clientCertificate"]), pki::ANY_CSR.key);
        world.cluster().rotate(&pair, "b").unwrap();
        drop(server);
        azure.state().resources.get_mut(&new.id.to_lowercase()).unwrap()["tags"] = json!({});
        let _server = world.start();
        assert_eq!(world.cluster().rotate(&pair, "b"), Err("NoLongerAdmitted".into()));
    }

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn a_kubelet_may_ask_for_its_public_address_and_a_join_does_not_need_the_right_to_read_it() {
        let mut world = World::in_own_cluster("127.0.0.1");
        let azure = Azure::serve(&mut world);
        let vm = azure.create("virtualMachines/a", json!({}));
        let public = format!("{}/Microsoft.Network/publicIPAddresses/a", azure::GROUP);
        azure.put(&public, json!({"properties": {"ipAddress": "203.0.113.7"}}));
        for resource in azure.state().resources.values_mut() {
            if let Some(primary) = resource.pointer_mut("/properties/ipConfigurations/0/properties") {
                primary["publicIPAddress"] = json!({"id": public});
            }
        }
        azure
            .state()
            .overrides
            .insert("publicipaddresses".into(), (403, json!({"error": {"code": "AuthorizationFailed"}})));
        let server = world.start();
        let pair = format!("{}{}", text(&azure.join(&server, &vm).send().ok()["clientCertificate"]), pki::ANY_CSR.key);
        azure.state().overrides.clear();
        let ask = |address: &str| {
            let csr = pki::csr(
                pki::P256,
                "/O=system:nodes/CN=system:node:a",
                &format!("-addext subjectAltName=DNS:a,IP:{address}"),
            );
            world.cluster().verdict(&world.cluster().file_as(&pair, &csr.pem, "server"))
        };
        ask("203.0.113.7").unwrap();
        ask("203.0.113.8").unwrap_err();
    }
}

mod recorded {
    use super::*;

    fn reply(name: &str) -> (u16, Value) {
        let file: Value =
            serde_json::from_str(&read(format!("{}/replies/{name}.json", std::env::var("AZURE_TEST_DATA").unwrap())))
                .unwrap();
        let body =
            file["body"].as_str().map_or_else(|| file["body"].clone(), |body| serde_json::from_str(body).unwrap());
        (file["status"].as_u64().unwrap() as u16, body)
    }

    #[test]
    #[ignore = "needs AZURE_TEST_DATA: use tests/run"]
    fn reads_real_lists_of_vms_and_interfaces_and_real_errors() {
        let (mut world, azure) = scene();
        let zeros = "00000000-0000-0000-0000-000000000000";
        let groups = ["aks-cit-virtualmachine", "aks-cit-virtualmachinescalesetvm"];
        world.rule(0, json!({"match": {"subscription": zeros, "resourceGroup": groups}, "joinWindow": "unlimited"}));
        let explain = |id: &str| world.admin(&format!("explain azure://{id} --config admin.yaml -o json"));
        for (list, name, set) in [("vm-list", "testresource", ""), ("vmss-vm-list", "vmss000000", "testparentresource")]
        {
            let vms = reply(list);
            let id = text(&vms.1["value"][0]["id"]).to_owned();
            // The recordings are of separate runs, so the interface is given the ID that this VM names.
            let mut interfaces = reply("nic-list");
            interfaces.1["value"][0]["id"] =
                vms.1["value"][0]["properties"]["networkProfile"]["networkInterfaces"][0]["id"].clone();
            let sets = json!({"value": [{"id": id.split("/virtualMachines/").next(), "name": "testParentResource"}]});
            let replies = [("/virtualmachines", vms), ("/networkinterfaces", interfaces), ("scalesets", (200, sets))];
            azure.state().overrides = replies.map(|(end, reply)| (end.to_owned(), reply)).into();
            let explained: Value = serde_json::from_str(&explain(&id).ok()).unwrap();
            assert_eq!(explained["result"]["servingNames"], json!([name, "10.0.0.4"]));
            let machine = &explained["facts"]["machine"];
            assert_eq!(
                [&machine["scaleSet"], &machine["vmSize"], &machine["location"]],
                [set, "Standard_D2s_v3", "eastus2"]
            );

            for (error, is_outage) in [("vm-404", false), ("group-404", false), ("vmss-vm-400", true)] {
                azure.state().overrides.insert("/virtualmachines".into(), reply(error));
                assert_eq!(explain(&id).exits(1).contains("cloud-unavailable"), is_outage, "{error}");
            }
        }
    }
}
