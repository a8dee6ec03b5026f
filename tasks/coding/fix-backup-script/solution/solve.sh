#!/bin/bash
cat >backup.sh <<'END'
#!/bin/bash
count=0
while IFS= read -r -d '' path; do
    target=$2/${path#"$1"/}
    mkdir -p "$(dirname "$target")"
    cp "$path" "$target"
    count=$((count + 1))
done < <(find "$1" -name '*.txt' -print0)
echo $count
END
