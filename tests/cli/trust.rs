//! `node-authorizer trust aws`.

use crate::support::aws::{OTHER_KEY, REGION_KEY};
use crate::support::double::Double;
use crate::support::process::{Finished, NODE_AUTHORIZER, command};
use crate::support::*;

/// In the layout of AWS's page. Every certificate but the RSA-2048 one is a decoy.
fn page(regions: &[(&str, &str)]) -> String {
    let section = |kind: &str, pem: &str| format!("------\n#### [ {kind} ]\n\n```\n{pem}```\n\n");
    let region = |(name, pem): &(&str, &str)| {
        let decoy = &OTHER_KEY.certificate;
        format!(
            "## Some (Place) — {name}\n\n{}{}{}",
            section("DSA", decoy),
            section("RSA-2048", pem),
            section("RSA", decoy)
        )
    };
    format!("# AWS public certificates\n\n{}", regions.iter().map(region).collect::<String>())
}

fn trust(world: &World, flags: &str) -> Finished {
    command(NODE_AUTHORIZER).current_dir(world.path("")).words("trust aws --into pinned").words(flags).run()
}

#[test]
fn pins_what_the_server_then_verifies_with_and_prints_its_fingerprint() {
    let mut world = World::standalone();
    let text = page(&[("eu-west-10", &OTHER_KEY.certificate), ("eu-west-1", &REGION_KEY.certificate)]);
    write(world.path("page.md"), format!("\u{feff}{}", text.replace('\n', "\r\n")));
    let fingerprint = pki::x509(&REGION_KEY.certificate, "-fingerprint -sha256");
    assert_has!(trust(&world, "--region eu-west-1 --from page.md").ok(), fingerprint.split_once('=').unwrap().1);

    let server = world.configure(json!({"authorizers": {"aws": {"certificates": "pinned"}}})).start();
    server.join_as(&server.world.launch(|_| {})).send().ok();
}

#[test]
fn fetches_a_url_but_not_in_the_clear_from_another_host() {
    let world = World::standalone();
    let site = Double::start("127.0.0.1", |head, _| match head.uri.path() {
        // As AWS's site has done.
        _ if !head.headers.contains_key("user-agent") => (403, String::new()),
        "/page.md" => (200, page(&[("eu-west-1", &REGION_KEY.certificate)])),
        _ => (404, String::new()),
    });
    let error = trust(&world, &format!("--region eu-west-1 --from {}/gone", site.url)).exits(1);
    assert_has!(error, "HTTP 404");
    assert_has!(error, "--from");
    assert_has!(trust(&world, "--region eu-west-1 --from http://192.0.2.1/page.md").exits(1), "must come over https");
    let untrusted = world.start();
    assert_has!(trust(&world, &format!("--region eu-west-1 --from {}/healthz", untrusted.url)).exits(1), "certificate");
    trust(&world, &format!("--region eu-west-1 --from {}/page.md", site.url)).ok();
    assert_eq!(read(world.path("pinned/rsa2048/eu-west-1.pem")), REGION_KEY.certificate);
}

#[test]
fn writes_nothing_unless_every_region_is_sound() {
    let world = World::standalone();
    write(world.path("page.md"), page(&[("eu-west-1", &REGION_KEY.certificate), ("eu-west-2", &world.ca.pem())]));
    write(world.path("page.html"), "<html>eu-west-1</html>");
    assert_has!(trust(&world, "--region eu-west-1,eu-west-3 --from page.md").exits(1), "no region eu-west-3");
    assert_has!(trust(&world, "--region eu-west-1,eu-west-2 --from page.md").exits(1), "not an RSA-2048 certificate");
    assert_has!(trust(&world, "--region eu-west-1 --from page.html").exits(1), "Markdown form");
    assert_has!(trust(&world, "--region ../eu-west-1 --from page.md").exits(2), "looks like eu-west-1");
    assert!(!world.path("pinned").exists());
}

#[test]
fn keeps_a_pinned_certificate_unless_told_to_replace_it() {
    let world = World::standalone();
    let pinned = world.path("pinned/rsa2048/eu-west-1.pem");
    write(&pinned, &OTHER_KEY.certificate);
    write(world.path("page.md"), page(&[("eu-west-1", &REGION_KEY.certificate)]));
    assert_has!(trust(&world, "--region eu-west-1 --from page.md").exits(1), "--replace");
    assert_eq!(read(&pinned), OTHER_KEY.certificate);
    assert_has!(trust(&world, "--region eu-west-1 --from page.md --replace").ok(), "written");
    assert_has!(trust(&world, "--region eu-west-1 --from page.md").ok(), "unchanged");
}

#[test]
fn pins_the_dsa_certificate_only_if_asked_and_only_a_dsa_one() {
    let world = World::standalone();
    let dsa = &aws::DSA_KEY.certificate;
    let text = page(&[("eu-west-1", &REGION_KEY.certificate)]);
    write(world.path("page.md"), text.replacen(&OTHER_KEY.certificate, &world.ca.pem(), 1));
    assert_has!(trust(&world, "--region eu-west-1 --from page.md --dsa").exits(1), "not a DSA certificate");
    write(world.path("page.md"), text.replacen(&OTHER_KEY.certificate, dsa, 1));
    trust(&world, "--region eu-west-1 --from page.md").ok();
    assert!(!world.path("pinned/dsa").exists());
    trust(&world, "--region eu-west-1 --from page.md --dsa").ok();
    assert_eq!(pki::sha256(&read(world.path("pinned/dsa/eu-west-1.pem"))), pki::sha256(dsa));
}
