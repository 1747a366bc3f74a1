export GIT_AUTHOR_DATE='2020-01-01T00:00Z' GIT_COMMITTER_DATE='2020-01-01T00:00Z'
git config --global user.name Test
git config --global user.email test@example.org
git init -q -b main origin
cd origin
seq 100 >numbers; git add .; git commit -qm first
git switch -qc side; sed -i 1d numbers; git commit -qam side
git switch -q main; echo 101 >>numbers; git commit -qam main
git merge -q --no-edit side
git gc -q
cd ..
git clone -q "file://$PWD/origin" copy
git -C copy fsck
git -C copy log --topo-order --format='%H %s'
