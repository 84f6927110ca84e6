fn main() -> anyhow::Result<()> {
    dynwatch_benches::run(|| 0)
}
