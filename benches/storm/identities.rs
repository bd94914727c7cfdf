//! The benchmarks of this server with other proofs than AWS's signed document.

use std::collections::HashMap;
use std::time::Duration;

use crate::Lab;
use crate::measure::Row;
use crate::ours::{grant_rights, p256, start_with_present_rights, storm, storm_of};
use crate::support::aws::Instance;
use crate::support::azure::{Azure, GROUP};
use crate::support::fleet::Member;
use crate::support::kops_controller::SERVER_NAME;
use crate::support::nodeup::{CONFIG_CALL, KopsOnAws, certificate_call};
use crate::support::storm::Target;
use crate::support::*;
use crate::tpm::Tpm;

const MACHINES: usize = 2000;

/// Runs a benchmark that changes the lab's config, and then puts the config back.
fn with_own_config(lab: &mut Lab, run: impl FnOnce(&mut Lab) -> Row) -> Row {
    let saved = (lab.world.config.clone(), lab.world.environment.clone());
    grant_rights(lab, &saved.0);
    let changes = with(&p256(lab).1, json!({"authorizers": {"aws": null}}));
    lab.world.configure(changes);
    let row = run(lab);
    (lab.world.config, lab.world.environment) = saved;
    Row { is_detail: true, ..row }
}

/// A rule lists every endorsement key.
pub fn tpm(lab: &mut Lab) -> Row {
    with_own_config(lab, |lab| {
        let tpms: HashMap<_, _> = lab.fleet[..MACHINES].iter().map(|it| (it.instance.id.clone(), Tpm::new())).collect();
        let hashes: Vec<_> = tpms.values().map(|tpm| &tpm.hash).collect();
        write(lab.world.path("challenge.key"), SECRET.repeat(2));
        lab.world.only("tpm", json!({"challengeKeyFile": "challenge.key"}), json!({"endorsementKey": hashes}));
        let server = start_with_present_rights(lab, &lab.world.config);
        let target = Target::new(&server.url, &lab.world.ca);
        storm_of(lab, &server, "node-authorizer, tpm", &lab.fleet[..MACHINES], async |it, _| {
            tpms[&it.instance.id].join(&target, &it.instance.address).await
        })
    })
}

/// The machines are in two scale sets.
pub fn azure(lab: &mut Lab) -> Row {
    with_own_config(lab, |lab| {
        let azure = Azure::serve(&mut lab.world);
        let fleet = at_once(["a", "b"], |set| {
            azure.put(&format!("{GROUP}/Microsoft.Compute/virtualMachineScaleSets/{set}"), json!({"properties": {}}));
            let member = |number: usize| {
                let vm = azure.create(&format!("virtualMachineScaleSets/{set}/virtualMachines/{number}"), json!({}));
                let request = vm.request(&azure.signer, json!({}));
                Member { instance: Instance { address: vm.address, ..Instance::new() }, request }
            };
            (0..MACHINES / 2).map(member).collect::<Vec<_>>()
        });
        let fleet: Vec<_> = fleet.into_iter().flatten().collect();
        let server = start_with_present_rights(lab, &lab.world.config);
        let mut row = storm(lab, &server, "node-authorizer, azure", &fleet);
        row.notes.push(format!("{} ARM calls", azure.state().arm_calls.len()));
        row
    })
}

/// Each machine asks for its config, and then for three certificates, as nodeup does.
pub fn nodeup(lab: &mut Lab) -> Row {
    with_own_config(lab, |lab| {
        lab.world.config["cluster"]["caFile"] = json!(lab.world.ca.cert);
        let kops = KopsOnAws::serve(&mut lab.world);
        lab.world.configure(json!({"authorizers": {"aws": {"certificates": "aws"}}, "kubelet": null}));
        kops.controller.state().skips_node_check = true;
        let bodies = [CONFIG_CALL.to_owned(), certificate_call(0)];
        let member = |it: &Member| Member {
            instance: it.instance.clone(),
            request: bodies.iter().map(|body| kops.token(&it.instance, body)).collect(),
        };
        let fleet: Vec<_> = lab.fleet[..MACHINES].iter().map(member).collect();
        let server = start_with_present_rights(lab, &lab.world.config);
        let mut target = Target::new(&format!("https://{}", server.nodeup_address()), &lab.world.ca);
        target.name = SERVER_NAME.try_into().unwrap();
        target.patience = Duration::from_secs(15);
        storm_of(lab, &server, "node-authorizer, nodeup", &fleet, async |it, _| {
            for (index, body) in bodies.iter().enumerate() {
                target.connect(&it.instance.address).await?.post("/bootstrap", text(&it.request[index]), body).await?;
            }
            Ok(Value::Null)
        })
    })
}
