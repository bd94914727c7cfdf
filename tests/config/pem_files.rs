//! Certificates, keys and kubeconfigs as real tools write them.

use crate::support::pki::{CA, Pair, openssl, spec};
use crate::support::process::command;
use crate::support::world::node_join;
use crate::support::*;

const ANYONE: &str = "--authorizer alwaysallow --node-name a --timeout 1s";

fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn a_bundle_made_with_cat_has_both_of_its_cas() {
    let mut world = World::standalone();
    let old = world.ca.pem();
    let new = Pair::root(&world.path(""), spec("/CN=new", CA)).pem();
    world.configure(json!({"cluster": {"caFile": "bundle.crt"}}));
    for bundle in [
        format!("{}{new}", old.trim_end()).into_bytes(),
        format!("\u{feff}{old}\u{feff}{new}").replace('\n', "\r\n").into_bytes(),
        format!("{old}{}", new.replace('\n', "\n    ")).into_bytes(),
        format!("{old}# ---BEGIN old CA---\n# {}\n{new}", new.replace('\n', "")).into_bytes(),
        [old.as_bytes(), b"Bag Attributes\n    friendlyName: Soci\xe9t\xe9 ENCRYPTED\n", new.as_bytes()].concat(),
    ] {
        write(world.path("bundle.crt"), bundle);
        assert_eq!(world.start().call("/v1/info").send().ok()["caBundle"], format!("{old}{new}"));
    }
}

#[test]
fn a_file_that_cannot_be_used_whole_is_refused_by_name_and_the_advice_converts_it() {
    let mut world = World::standalone();
    let pem = world.ca.pem();
    let ca = world.ca.cert.display().to_string();
    let der = pem::parse(&pem).unwrap().into_contents();
    let pkcs7 = openssl(&format!("crl2pkcs7 -nocrl -certfile {ca}"), "");
    world.configure(json!({"cluster": {"caFile": "given.cer"}}));
    for (contents, advice) in [
        (der, Some("openssl x509 -inform der")),
        (utf16(&pem), Some("iconv")),
        (openssl("x509 -trustout -addtrust clientAuth", &pem).into_bytes(), Some("openssl x509")),
        (pkcs7.into_bytes(), Some("openssl pkcs7")),
        (format!("{pem}{}", &pem[..200]).into_bytes(), None),
        (format!("{pem}{}", &pem[200..]).into_bytes(), None),
    ] {
        write(world.path("given.cer"), contents);
        let error = world.start_error(json!({}));
        assert_has!(error, "given.cer");
        let Some(advice) = advice else {
            assert_has!(error, "cut short");
            continue;
        };
        let line = error.split('`').find(|part| part.starts_with(advice)).unwrap().replace("FILE", "given.cer");
        write(world.path("given.cer"), command("sh").current_dir(world.path("")).args(["-c", &line]).run().ok());
        assert_eq!(world.start().call("/v1/info").send().ok()["caBundle"], pem);
    }
    write(world.path("given.cer"), [pem.as_bytes(), &utf16(&pem)].concat());
    assert_has!(world.start_error(json!({})), "part of it is not PEM");
    assert_has!(world.start_error(json!({"cluster": {"caFile": "/dev/zero"}})), "4 MiB at most");
    write(world.path("export.json"), utf16("{}"));
    assert_has!(world.nodes("import export.json").exits(1), "export.json: it must be text in UTF-8");
}

#[test]
fn a_chain_with_its_ca_first_is_named_as_such() {
    let world = World::standalone();
    let own = world.ca.issue(spec("/CN=server", "subjectAltName=IP:127.0.0.1"));
    write(&own.cert, world.ca.pem() + &own.pem());
    assert_has!(world.start_error(json!({"tls": {"certFile": own.cert, "keyFile": own.key}})), "must come first");
}

#[test]
fn node_join_says_why_it_does_not_trust_the_server() {
    let mut world = World::standalone();
    let other = Pair::root(&world.path(""), spec("/CN=Other CA", CA));
    let address = "subjectAltName=IP:127.0.0.1";
    for (own, cause) in [
        (other.issue(spec("/CN=server", address)), "issued by \"CN=Other CA\""),
        (world.ca.issue(spec("/CN=server", &format!("{address} basicConstraints=CA:TRUE"))), "marked as a CA"),
        (world.ca.issue(spec("/CN=server", "subjectAltName=DNS:join.test")), "not for that name, but for join.test"),
    ] {
        let config = world.configure(json!({"tls": {"certFile": own.cert, "keyFile": own.key}})).config.to_string();
        let error = world.start_from(&config).node_join("node", ANYONE).run().exits(4);
        assert_has!(error, cause);
        assert_has!(error, format!("--ca-file {}", world.ca.cert.display()));
    }
}

#[test]
fn both_ends_name_a_balancers_proxy_header() {
    use std::io::Write;
    let world = World::standalone();
    let server = world.start();
    let balancer = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}", balancer.local_addr().unwrap());
    let port = server.port;
    std::thread::spawn(move || {
        for mut client in balancer.incoming().flatten() {
            let mut target = std::net::TcpStream::connect(("127.0.0.1", port)).unwrap();
            target.write_all(b"PROXY TCP4 10.0.0.1 10.0.0.2 1 2\r\n").unwrap();
            let _ = std::io::copy(&mut target, &mut client);
        }
    });
    assert_has!(node_join(&world, &url, "node", ANYONE).run().exits(4), "PROXY protocol");
    let warning = server.daemon.log().lines().find(|line| line.contains("PROXY protocol")).map(str::to_owned);
    assert_has!(warning.unwrap(), "WARN");
}

mod cluster {
    use super::*;
    use crate::support::process::NODE_AUTHORIZER;

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn a_kubeconfig_that_kubectl_takes_works() {
        let world = World::in_shared_cluster();
        let cluster = world.cluster();
        let flat = cluster.kubectl().words("config view --raw --flatten").run().ok();
        let (_, rest) = flat.split_once("certificate-authority-data: ").unwrap();
        let data = rest.lines().next().unwrap();
        let lines: Vec<_> = data.as_bytes().chunks(64).map(|line| str::from_utf8(line).unwrap()).collect();
        let path = world.path("kubeconfig");
        for (contents, variable) in [
            (
                flat.replace(data, &format!("|\n      {}", lines.join("\n      "))).into_bytes(),
                path.display().to_string(),
            ),
            (utf16(&flat.replace('\n', "\r\n")), path.display().to_string()),
            (flat.clone().into_bytes(), format!("/absent:{}", path.display())),
        ] {
            write(&path, contents);
            command("kubectl").env("KUBECONFIG", &variable).words("get nodes").run().ok();
            command(NODE_AUTHORIZER).env("KUBECONFIG", &variable).words("why nothing").run().ok();
        }
        // kubectl would try plain HTTP, which no API server speaks.
        write(&path, flat.replace("https://", ""));
        command(NODE_AUTHORIZER).env("KUBECONFIG", &path).words("why nothing").run().ok();
        assert_has!(
            command(NODE_AUTHORIZER).env("KUBECONFIG", "/absent").words("nodes list").run().exits(1),
            "/absent"
        );
    }
}
