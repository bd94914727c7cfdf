//! Tells the cloud from the firmware's tables. Probing instead would let whoever answers at the metadata address choose.

use std::path::Path;

const AWS: &[&str] = &["aws", "aws-sts"];
const GCE: &[&str] = &["gce"];

/// A file under `/sys`, a text that it holds in lower case, and the authorizers of the cloud that this points to.
const SIGNS: [(&str, &str, &[&str]); 5] = [
    ("class/dmi/id/sys_vendor", "amazon ec2", AWS),
    ("class/dmi/id/bios_vendor", "amazon ec2", AWS),
    // Instances on Xen have a version such as 4.11.amazon.
    ("class/dmi/id/bios_version", ".amazon", AWS),
    ("class/dmi/id/product_name", "google compute engine", GCE),
    ("class/dmi/id/board_name", "google compute engine", GCE),
];

pub fn authorizers(sys: &Path) -> &'static [&'static str] {
    let holds = |file: &str, sign: &str| {
        std::fs::read_to_string(sys.join(file)).is_ok_and(|text| text.to_lowercase().contains(sign))
    };
    SIGNS.into_iter().find(|(file, sign, _)| holds(file, sign)).map_or(&[], |(_, _, authorizers)| authorizers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_the_clouds_from_each_other_and_from_the_rest() {
        for (file, text, expected) in [
            ("sys_vendor", "Amazon EC2\n", AWS),
            ("bios_version", "4.11.amazon\n", AWS),
            ("product_name", "Google Compute Engine\n", GCE),
            // A Chromebook.
            ("sys_vendor", "Google\n", &[]),
            ("sys_vendor", "Xen\n", &[]),
        ] {
            let sys = tempfile::tempdir().unwrap();
            crate::files::write(&sys.path().join("class/dmi/id").join(file), text, 0o644).unwrap();
            assert_eq!(authorizers(sys.path()), expected, "{text}");
        }
    }
}
