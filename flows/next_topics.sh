# next_topics.sh FILE COUNT: prints the next topics of a file that has one a line. The job's state
# has those that are done, and is saved only if the run succeeds.
LC_ALL=C awk -v count="$2" -v state="$DULY_STATE/written" '
    BEGIN { while ((getline topic < state) > 0) written[topic]; close(state) }
    { sub(/^\357\273\277/, ""); gsub(/^[ \t]+|[ \t\r]+$/, "") }
    !NF || listed[$0]++ { next }
    $0 in written { print > state; next }
    count-- > 0 { print > state; print }' < "$1"
