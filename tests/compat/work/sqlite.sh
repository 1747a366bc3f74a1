sqlite3 data.db <<'EOF'
pragma journal_mode = wal;
pragma temp_store = file;
pragma mmap_size = 1000000;
create table numbers as select value as n, hex(value) as text from generate_series(1, 50000);
create index by_text on numbers(text);
vacuum;
.backup copy.db
EOF
for writer in 1 2 3; do
    sqlite3 -cmd '.timeout 60000' data.db "insert into numbers values ($writer, 'more')" &
done
wait
sqlite3 data.db 'pragma integrity_check; select count(*), sum(n) from numbers'
sqlite3 copy.db 'select count(*) from numbers'
