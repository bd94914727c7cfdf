//! With proxy variables and no exclusions, cloud API calls use the proxy and metadata calls never do.

use std::sync::{Arc, Mutex};

use crate::support::aws::{Imds, REGION};
use crate::support::double::Double;
use crate::support::gce::Google;
use crate::support::http::Call;
use crate::support::sts::Sts;
use crate::support::*;

/// A forward proxy for plain HTTP on loopback, and the URLs that have gone through it.
fn proxy(world: &mut World) -> (Double, Arc<Mutex<Vec<String>>>) {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let double = Double::start("127.0.0.1", move |head, body| {
        assert_eq!(head.uri.host(), Some("127.0.0.1"));
        log.lock().unwrap().push(head.uri.to_string());
        let call =
            Call::get(&head.uri.to_string(), "/dev/null".as_ref()).args(["--request", head.method.as_str()]).post(body);
        let reply = head
            .headers
            .iter()
            .fold(call, |call, (name, value)| call.header(&format!("{name}: {}", value.to_str().unwrap())))
            .send();
        (reply.status, reply.body)
    });
    world
        .environment
        .extend(["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"].map(|name| (name, double.url.clone())));
    (double, seen)
}

#[test]
fn on_aws() {
    let mut world = World::standalone();
    let sts = Sts::serve(&mut world);
    let instance = world.launch(|_| {});
    let (_proxy, seen) = proxy(&mut world);
    let imds = Imds::start("127.0.0.1", &instance);
    imds.grant(Some("masters"), &["FROMIMDS", "secret", "token"].map(String::from));
    world.environment.retain(|(name, _)| !name.contains("ACCESS_KEY"));
    world.environment.push(("AWS_EC2_METADATA_SERVICE_ENDPOINT", imds.double.url.clone()));

    let request = sts::request(&sts.session_of(&instance, "aws:ec2-instance"), REGION, Timestamp::now(), "prod");
    world.start().join(&request).from(&instance.address).send().ok();
    assert_has!(world.ec2.state().authorization, "FROMIMDS");
    assert_eq!(*seen.lock().unwrap(), [format!("{}/", sts.double.url), format!("{}/", world.ec2.double.url)]);
}

#[test]
fn on_gce() {
    let mut world = World::standalone();
    let google = Google::serve(&mut world);
    let (_proxy, seen) = proxy(&mut world);
    let vm = google.create(json!({}));
    vm.join(&world.start()).send().ok();
    let url = &google.double.url;
    assert_eq!(*seen.lock().unwrap(), [format!("{url}/certs"), format!("{url}/compute/v1/{}", vm.path())]);
}
