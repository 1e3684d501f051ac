//! `.weir.yaml`, and the flags that say the same.

use crate::manifests::{folder, object, pod, policy, run_in};

#[test]
fn the_file_and_the_flags_leave_out_paths_switch_checks_off_and_set_what_fails() {
    let egress = "podSelector: {}, policyTypes: [Egress], egress: [{to: [{ipBlock: {cidr: 192.0.2.53/32}}]}]";
    let mistake = policy("shop/out", egress);
    let foreign = object("crd.antrea.io/v1beta1", "NetworkPolicy", "shop/a", "", "");
    let variable = policy("shop/in", "podSelector: {}, ingress: [{ports: [{port: '${PORT}'}]}]");
    for (text, setting, flag) in [
        (&mistake, "exclude: [old]", "--exclude old"),
        (&mistake, "exclude: /deploy/*/*.yaml", "--exclude ./deploy/old/"),
        (&mistake, "disable: [dns-blocked]", "--disable dns-blocked"),
        (&mistake, "failOn: never", "--fail-on never"),
        (&mistake, "clusterDNS: 192.0.2.53", "--cluster-dns 192.0.2.53"),
        (&foreign, "accept: [NetworkPolicy/shop]", "--accept deploy/old/a.yaml"),
        (&variable, "variables: {PORT: 8080}", "--var PORT=8080"),
    ] {
        let root = folder(&[("deploy/web.yaml", &pod("shop/web")), ("deploy/old/a.yaml", text)]);
        let check = |flag: &str| run_in(&root, &format!("check -f deploy {flag}"));
        let (plain, flagged) = (check(""), check(flag));
        std::fs::write(root.path().join(".weir.yaml"), setting).unwrap();
        assert_eq!([plain.code, flagged.code, check("").code], [1, 0, 0], "{setting}: {flagged:?}");
    }
}

#[test]
fn a_bad_setting_is_refused_with_its_line() {
    for (setting, words) in [
        ("exclud: [a]", "did you mean `exclude`"),
        ("fetch: true", "there is no setting"),
        ("disable: [dns]", "brackets"),
        ("failOn: [error]", "takes a string"),
        ("exclude: ['a**b']", "is no pattern"),
        ("exclude: [a", "not valid YAML"),
    ] {
        let root = folder(&[
            ("web.yaml", &pod("shop/web")),
            (".weir.yaml", &format!("# Ours\n{setting}")),
        ]);
        run_in(&root, "check -f .").refused(&[".weir.yaml:2", words]);
    }
}
