//! The `vault` signer, against a real Vault.

use crate::support::pki::{CA, P256, P384, Pair, RSA, Spec, spec, verifies};
use crate::support::process::{Daemon, command, free_port};
use crate::support::world::named;
use crate::support::*;

const PAGE: &str = include_str!("../../docs/tasks/ca.md");

struct Vault {
    address: String,
    root_token: String,
    unseal_key: String,
    _daemon: Daemon,
}

impl Vault {
    /// Starts a Vault with TLS, follows the manual to give it a new CA of this kind, and configures the world for that.
    fn serve(world: &mut World, kind: &str, vaults_name: &str) -> (Self, Pair) {
        let port = free_port();
        let tls = world.ca.issue(spec("/CN=vault", "subjectAltName=IP:127.0.0.1"));
        let listener =
            json!({"address": format!("127.0.0.1:{port}"), "tls_cert_file": tls.cert, "tls_key_file": tls.key});
        let config = json!({"storage": {"inmem": {}}, "disable_mlock": true, "disable_clustering": true, "listener": {"tcp": listener}});
        write(world.path("vault.json"), config.to_string());
        let daemon = Daemon::start(
            command("vault").current_dir(world.path("")).words("server -config vault.json"),
            &world.path(""),
        );
        let address = format!("https://127.0.0.1:{port}");
        let init = || {
            http::Call::get(&format!("{address}/v1/sys/init"), &world.ca.cert)
                .json(&json!({"secret_shares": 1, "secret_threshold": 1}))
        };
        let keys = eventually("Vault", || Some(init().send()).filter(|reply| reply.status == 200)).value();
        let vault = Self {
            root_token: text(&keys["root_token"]).into(),
            unseal_key: text(&keys["keys"][0]).into(),
            address,
            _daemon: daemon,
        };
        vault.run(world, "vault operator unseal $UNSEAL_KEY");

        let ca = world.ca.issue(Spec { key: kind, ..spec("/CN=In Vault", CA) });
        write(world.path("ca.key"), read(&ca.key));
        vault.run(world, &block(PAGE, "vault transit import").replace("rsa-2048", vaults_name));
        let app_role = json!({"roleId": read(world.path("role-id")), "secretIdFile": "secret-id"});
        let settings = json!({"certFile": ca.cert, "address": vault.address, "caFile": world.ca.cert, "key": "kubernetes-ca", "appRole": app_role});
        world.configure(json!({"signer": {"local": null, "vault": settings}}));
        (vault, ca)
    }

    fn run(&self, world: &World, script: &str) -> String {
        let mut shell = command("sh");
        shell.current_dir(world.path("")).env("VAULT_CACERT", &world.ca.cert);
        shell.envs([
            ("VAULT_ADDR", &self.address),
            ("VAULT_TOKEN", &self.root_token),
            ("UNSEAL_KEY", &self.unseal_key),
        ]);
        shell.args(["-ec", script]).run().ok()
    }
}

#[track_caller]
fn joins(server: &Server) -> String {
    let reply = eventually("a join", || Some(server.join(&named("a")).send()).filter(|reply| reply.status == 200));
    text(&reply.ok()["clientCertificate"]).to_owned()
}

#[test]
#[ignore = "needs Vault: use tests/run"]
fn signs_with_each_kind_of_key_and_keeps_to_its_version() {
    for (kind, vaults_name) in [(RSA, "rsa-2048"), (P256, "ecdsa-p256"), (P384, "ecdsa-p384")] {
        let mut world = World::standalone();
        let (vault, ca) = Vault::serve(&mut world, kind, vaults_name);
        let certificate = joins(&world.start());
        assert!(verifies(&certificate, &world.ca.cert, "sslclient") && certificate.ends_with(&ca.pem()), "{kind}");
        assert_has!(world.admin("doctor --config admin.yaml").stdout, "ok       the signer");
        vault.run(&world, &format!("vault write transit/keys/other type={vaults_name}; echo 'path \"transit/sign/*\" {{ capabilities = [\"update\"] }}' | vault policy write node-authorizer -"));
        assert_has!(
            world.start_error(json!({"signer": {"vault": {"key": "other"}}})),
            "is not the key of the first certificate"
        );
        let beyond =
            world.start_from(&with(&world.config, json!({"signer": {"vault": {"keyVersion": 2}}})).to_string());
        assert_has!(beyond.refuses(beyond.join(&named("a")), "503 signer-unavailable")["cause"], "version");
    }
}

#[test]
#[ignore = "needs Vault: use tests/run"]
fn logs_in_again_when_its_token_expires_and_waits_while_vault_is_sealed() {
    let mut world = World::standalone();
    let (vault, _) = Vault::serve(&mut world, P256, "ecdsa-p256");
    vault.run(&world, "vault write auth/approle/role/node-authorizer token_ttl=3s");
    let server = world.start();
    joins(&server);
    until("the token to expire", || {
        vault.run(&world, "vault list -format=json auth/token/accessors").lines().count() == 3
    });
    server.join(&named("a")).send().ok();

    vault.run(&world, "vault operator seal");
    assert_has!(server.refuses(server.join(&named("b")), "503 signer-unavailable")["cause"], "Vault is sealed");
    assert!(server.is_ready());
    drop(server);
    let server = world.start_from(&world.config.to_string());
    assert!(!server.is_ready());
    vault.run(&world, "vault operator unseal $UNSEAL_KEY");
    joins(&server);
    assert!(!server.daemon.log().contains(&read(world.path("secret-id"))) && !server.daemon.log().contains("hvs."));
}

#[test]
#[ignore = "needs Vault: use tests/run"]
fn reads_a_token_file_again_when_its_token_is_refused() {
    let mut world = World::standalone();
    let (vault, _) = Vault::serve(&mut world, P256, "ecdsa-p256");
    for (changes, cause) in [
        (json!({"tokenFile": "token"}), "give one of tokenFile and appRole"),
        (json!({"address": "http://vault.test"}), "must be an https:// URL"),
        (json!({"key": "../../sys/seal"}), "is not a path in Vault"),
    ] {
        assert_has!(world.start_error(json!({"signer": {"vault": changes}})), cause);
    }
    world.configure(json!({"signer": {"vault": {"appRole": null, "tokenFile": "token", "mount": "transit/"}}}));
    let new_token = "{ vault token create -policy node-authorizer -field token; echo; } >token";
    vault.run(&world, new_token);
    let server = world.start();
    vault.run(&world, "vault token revoke $(cat token)");
    assert_has!(server.refuses(server.join(&named("a")), "503 signer-unavailable")["cause"], "the token has expired");
    vault.run(&world, new_token);
    joins(&server);
}

#[test]
#[ignore = "needs Vault: use tests/run"]
fn a_wrong_secret_id_is_sent_only_once_so_that_the_role_is_not_locked_out() {
    let mut world = World::standalone();
    let _vault = Vault::serve(&mut world, P256, "ecdsa-p256");
    let right = read(world.path("secret-id"));
    write(world.path("secret-id"), "stale");
    let server = world.start_from(&world.config.to_string());
    let start = std::time::Instant::now();
    while start.elapsed().as_secs() < 3 {
        assert_has!(
            server.refuses(server.join(&named("a")), "503 signer-unavailable")["cause"],
            "tried again in an hour"
        );
    }
    server.shows("cloud_calls_total{api=\"vault\",result=\"error\"} 1");
    write(world.path("secret-id"), right);
    joins(&server);
}

#[test]
#[ignore = "needs Vault: use tests/run"]
fn a_rule_that_is_added_while_vault_is_sealed_decides_the_first_join_afterwards() {
    let mut world = World::standalone();
    let (vault, _) = Vault::serve(&mut world, P256, "ecdsa-p256");
    world.configure(json!({"tls": {"certFile": null, "keyFile": null, "names": "127.0.0.1"}}));
    let file = world.config_file(&world.config.to_string());
    let server = world.listening(world.spawn(&file, ""));
    joins(&server);

    vault.run(&world, "vault operator seal");
    let deny =
        json!({"name": "no", "authorizer": "alwaysallow", "action": "deny", "when": "machine.requested == 'banned'"});
    write(&file, with(&world.config, json!({"rules": [deny, world.config["rules"][1]]})).to_string());
    server.shows("reload_failed 1");
    assert_eq!(server.call("/healthz").send().status, 200);
    vault.run(&world, "vault operator unseal $UNSEAL_KEY");
    server.refuses(server.join(&named("banned")), "403 denied-by-rule");
    server.shows("reload_failed 0");
    joins(&server);
}
