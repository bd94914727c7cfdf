//! A double of DescribeInstances for load: EC2's latency, its throttle, and replies of a real instance's size.
//!
//! It answers for STS too, after 20 ms. It checks no signature, and takes a session token `i-…` as that instance's.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::aws::ACCOUNT;
use super::double::{Double, header, pairs};
use super::ec2::{error, reservation};
use super::fleet::Member;
use super::{World, sts};

const BUCKET: f64 = 100.0;
const REFILL: f64 = 20.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mood {
    /// Answers after 100 ms, and throttles as AWS documents.
    Real,
    /// Answers at once, and never throttles.
    Instant,
    /// Someone else in the account has emptied the bucket.
    Throttling,
    Hanging,
    Garbage,
}

pub struct State {
    pub mood: Mood,
    pub calls: usize,
    pub throttled: usize,
    instances: HashMap<String, String>,
    bucket: (f64, Instant),
}

pub struct BusyEc2 {
    _double: Double,
    state: Arc<Mutex<State>>,
}

impl BusyEc2 {
    /// Starts the double, and points the world's servers at it in place of the usual one.
    pub fn serve(world: &mut World, fleet: &[Member]) -> Self {
        let state = State {
            mood: Mood::Real,
            calls: 0,
            throttled: 0,
            instances: HashMap::new(),
            bucket: (BUCKET, Instant::now()),
        };
        let state = Arc::new(Mutex::new(state));
        let shared = state.clone();
        let double = Double::start("127.0.0.1", move |head, body| {
            if body.contains("GetCallerIdentity") {
                let role = match header(head, "x-amz-security-token") {
                    id if id.starts_with("i-") => format!("aws:ec2-instance/{id}"),
                    _ => "masters/i-0abc".to_owned(),
                };
                std::thread::sleep(Duration::from_millis(20));
                return (200, sts::identity(&format!("arn:aws:sts::{ACCOUNT}:assumed-role/{role}")));
            }
            let (reply, mood) = shared.lock().unwrap().answer(&body);
            if mood != Mood::Instant {
                std::thread::sleep(Duration::from_millis(if mood == Mood::Hanging { 30_000 } else { 100 }));
            }
            reply
        });
        world
            .environment
            .extend(["AWS_ENDPOINT_URL_EC2", "AWS_ENDPOINT_URL_STS"].map(|name| (name, double.url.clone())));
        let ec2 = Self { _double: double, state };
        ec2.add(fleet);
        ec2
    }

    pub fn add(&self, fleet: &[Member]) {
        let unread = format!("{}</item></instancesSet>", unread_parts());
        let describe = |member: &Member| reservation(&member.instance).replace("</item></instancesSet>", &unread);
        self.state().instances.extend(fleet.iter().map(|member| (member.instance.id.clone(), describe(member))));
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

impl State {
    fn answer(&mut self, body: &str) -> ((u16, String), Mood) {
        self.calls += 1;
        let tokens = (self.bucket.0 + self.bucket.1.elapsed().as_secs_f64() * REFILL).min(BUCKET);
        if self.mood == Mood::Throttling || (self.mood == Mood::Real && tokens < 1.0) {
            self.throttled += 1;
            return (error(503, "RequestLimitExceeded", "Request limit exceeded."), self.mood);
        }
        self.bucket = ((tokens - 1.0).max(0.0), Instant::now());
        let items: String =
            pairs(body).iter().filter_map(|(_, value)| self.instances.get(value).map(String::as_str)).collect();
        let reply =
            format!("<DescribeInstancesResponse><reservationSet>{items}</reservationSet></DescribeInstancesResponse>");
        let garbage = ["<html>Bad gateway", "\0\u{1}{", "", &reply[..reply.len() / 2]];
        ((200, if self.mood == Mood::Garbage { garbage[self.calls % 4].to_owned() } else { reply }), self.mood)
    }
}

/// What EC2 also sends for each instance, and the SDK has to parse.
fn unread_parts() -> String {
    let fields = |names: &str| -> String {
        names.split(' ').map(|name| format!("<{name}>some-value-0123456789</{name}>")).collect()
    };
    let groups = format!("<item>{}</item>", fields("groupId groupName")).repeat(3);
    let disks = format!("<item>{}<ebs>{}</ebs></item>", fields("deviceName"), fields("volumeId status")).repeat(2);
    let interface = format!(
        "<item>{}<groupSet>{groups}</groupSet><attachment>{}</attachment></item>",
        fields("networkInterfaceId subnetId vpcId description ownerId status macAddress interfaceType"),
        fields("attachmentId status")
    );
    format!(
        "{}<groupSet>{groups}</groupSet><blockDeviceMapping>{disks}</blockDeviceMapping><metadataOptions>{}</metadataOptions><unread>{}</unread>",
        fields(
            "keyName reason architecture rootDeviceType rootDeviceName virtualizationType clientToken hypervisor bootMode platformDetails usageOperation"
        ),
        fields("state httpTokens httpEndpoint httpProtocolIpv6 instanceMetadataTags"),
        interface.repeat(2),
    )
}
