//! Documents that AWS really signed. EC2 is still the double.

use std::path::PathBuf;

use crate::support::aws::{Instance, altered};
use crate::support::pki::ANY_CSR;
use crate::support::process::{NODE_AUTHORIZER, command};
use crate::support::*;

/// File, region, account, instance.
const DOCUMENTS: [[&str; 4]; 2] = [
    ["us-east-2.2018.rsa2048", "us-east-2", "437526006925", "i-075f088c72ad3271c"],
    ["ap-southeast-2.2026.rsa2048", "ap-southeast-2", "189292791360", "i-0c5541936caf78c12"],
];

fn data(path: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("AWS_TEST_DATA").expect("AWS_TEST_DATA: use tests/run")).join(path)
}

/// Trusts every published region, and has EC2 know both instances.
fn prepare(world: &mut World) -> [(Instance, String); 2] {
    world.configure(json!({"authorizers": {"aws": {"certificates": data("certificates")}}}));
    world.rule(0, json!({"match": {"account": DOCUMENTS.map(|[_, _, account, _]| account)}}));
    DOCUMENTS.map(|[file, region, account, id]| {
        let instance = world.launch(|it| (it.region, it.account, it.id) = (region.into(), account.into(), id.into()));
        (instance, read(data(&format!("documents/{file}"))))
    })
}

mod cluster {
    use super::*;

    #[test]
    #[ignore = "needs real documents and a control plane: use tests/run"]
    fn the_dsa_form_gets_a_token_on_the_kops_route_and_not_once_altered() {
        use base64::prelude::{BASE64_STANDARD, Engine};
        let mut world = World::in_own_cluster("127.0.0.1");
        let [(instance, _), _] = prepare(&mut world);
        let server = world.configure(json!({"kops": {"authorizer": "aws"}})).start();
        let proof = read(data("documents/us-east-2.2018.pkcs7"));
        let ask = |proof: &str| {
            server
                .call("/authorize/host")
                .json(&json!({"Document": BASE64_STANDARD.encode(proof)}))
                .from(&instance.address)
        };
        server.refuses(ask(&altered(&proof, &instance.id, "i-00000000000000bad")), "403 invalid-proof");
        assert_eq!(ask(&proof).send().ok()["Spec"]["NodeName"], instance.dns_name);
    }

    #[test]
    #[ignore = "needs real documents and a control plane: use tests/run"]
    fn each_gets_a_certificate_that_the_api_server_accepts() {
        let mut world = World::in_shared_cluster();
        let documents = prepare(&mut world);
        let server = world.start();
        for (instance, proof) in documents {
            let reply = server.join_with(&instance, json!({"proof": proof})).send().ok();
            let user = world.cluster().whoami(text(&reply["clientCertificate"]), &ANY_CSR.key);
            assert_eq!(user["username"], format!("system:node:{}", instance.dns_name));
            assert_eq!(user["groups"], json!(["system:nodes", "system:authenticated"]));
            assert_eq!(world.cluster().record(&instance.dns_name).unwrap()["spec"]["machine"], instance.machine());
        }
    }
}

#[test]
#[ignore = "needs real documents: use tests/run"]
fn denies_each_once_altered() {
    let mut world = World::standalone();
    let documents = prepare(&mut world);
    let server = world.start();
    for (instance, proof) in documents {
        let other = world.launch(|it| {
            (it.region, it.account, it.id) =
                (instance.region.clone(), instance.account.clone(), "i-00000000000000bad".into())
        });
        server.refuses(
            server.join_with(&other, json!({"proof": altered(&proof, &instance.id, &other.id)})),
            "403 invalid-proof",
        );
    }
    assert_eq!(world.ec2.state().calls.len(), 0);
}

#[test]
#[ignore = "needs real documents: use tests/run"]
fn denies_each_under_another_regions_key() {
    let mut world = World::standalone();
    let documents = prepare(&mut world);
    world.configure(json!({"authorizers": {"aws": {"certificates": "aws"}}}));
    for (instance, _) in &documents {
        write(
            world.path(&format!("aws/rsa2048/{}.pem", instance.region)),
            read(data("certificates/rsa2048/eu-west-1.pem")),
        );
    }
    let server = world.start();
    for (instance, proof) in documents {
        server.refuses(server.join_with(&instance, json!({"proof": proof})), "403 invalid-proof");
    }
    assert_eq!(world.ec2.state().calls.len(), 0);
}

#[test]
#[ignore = "needs real documents: use tests/run"]
fn denies_the_dsa_form_and_names_the_right_one() {
    let mut world = World::standalone();
    let [(instance, _), _] = prepare(&mut world);
    let server = world.start();
    let proof = read(data("documents/us-east-2.2018.pkcs7"));
    assert_has!(
        server.refuses(server.join_with(&instance, json!({"proof": proof})), "403 invalid-proof")["detail"],
        "not pkcs7"
    );
}

/// The excerpt has the page's layout with placeholders for certificates, so the real one is put in its place.
#[test]
#[ignore = "needs real documents: use tests/run"]
fn trust_reads_the_layout_of_awss_page() {
    let folder = tempfile::tempdir().unwrap();
    let trust = |page: PathBuf| {
        command(NODE_AUTHORIZER)
            .current_dir(&folder)
            .words("trust aws --region us-west-2 --into out --from")
            .arg(page)
            .run()
    };
    assert_has!(
        trust(data("regions-certs-excerpt.md")).exits(1),
        "the RSA-2048 section of us-west-2: a certificate is not valid X.509"
    );

    let real = read(data("certificates/rsa2048/us-west-2.pem"));
    let body: Vec<_> = real.lines().filter(|line| !line.starts_with("-----")).collect();
    write(
        folder.path().join("page.md"),
        read(data("regions-certs-excerpt.md")).replace("cnNhMjA0OC11cy13ZXN0LTI=", &body.join("\n")),
    );
    trust("page.md".into()).ok();
    assert_eq!(pki::sha256(&read(folder.path().join("out/rsa2048/us-west-2.pem"))), pki::sha256(&real));
}
